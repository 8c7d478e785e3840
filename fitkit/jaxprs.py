"""Looking inside traced programs."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, those in nested calls, loops and branches too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def has_convolution(jaxpr: core.Jaxpr) -> bool:
    return any(equation.primitive.name == "conv_general_dilated" for equation in equations(jaxpr))
