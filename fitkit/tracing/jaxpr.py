"""Looking inside traced programs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend import core

from fitkit import compat


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, those in nested calls, loops and branches too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in compat.jaxprs_in_params(equation.params):
            yield from equations(inner)


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def has_convolution(jaxpr: core.Jaxpr) -> bool:
    return any(equation.primitive.name == "conv_general_dilated" for equation in equations(jaxpr))


def constant_results(traced: core.ClosedJaxpr) -> list[np.ndarray] | None:
    """The results of a program that only fills arrays with constants; None for any other."""
    fills: dict[Any, Any] = {}

    def fill_of(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) and not shape_of(var) else fills.get(id(var))

    for equation in traced.jaxpr.eqns:
        if equation.primitive.name == "broadcast_in_dim":
            fills[id(equation.outvars[0])] = fill_of(equation.invars[0])
    results: list[Any] = traced.jaxpr.outvars
    if any(fill_of(var) is None for var in results):
        return None
    return [np.broadcast_to(np.array(fill_of(var), var.aval.dtype), shape_of(var)) for var in results]
