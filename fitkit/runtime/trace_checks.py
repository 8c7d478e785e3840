"""Inputs that a model accepts without complaint, but misreads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fitkit.data.arrays import find_first
from fitkit.errors import DataError, ShapeError, warn
from fitkit.tracing.jaxpr import equations, shape_of


def input_checks(jaxpr: core.Jaxpr, variables: Sequence[Any], what: str, x: Any) -> Callable[[Any], None]:
    """Check the shapes, and return the check of the values. `variables` begin with those that hold rows of `x`."""
    sizes: list[tuple[int, int]] = []
    for place, (batch, array) in enumerate(zip(variables, jax.tree.leaves(x), strict=False)):
        _check_rows_stay_apart(jaxpr, shape_of(batch), what, array)
        for equation in jaxpr.eqns:
            if equation.params.get("name") == "_take" and equation.invars[1] is batch:
                table, result = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
                if result == (*shape_of(batch), *table[1:]):
                    sizes.append((place, table[0]))

    def check_ids(x: Any) -> None:
        for place, count in sizes:
            _check_ids(what, jax.tree.leaves(x)[place], count)

    return check_ids


def _check_rows_stay_apart(jaxpr: core.Jaxpr, batch: tuple[int, ...], what: str, x: np.ndarray) -> None:
    """Flax's Conv takes a batch that lacks an axis for a single sample."""
    for equation in equations(jaxpr):
        is_convolution = equation.primitive.name == "conv_general_dilated"
        if is_convolution and shape_of(equation.invars[0])[:-1] == (1, *batch[:-1]) and batch[0] > 1:
            raise ShapeError(
                f"The {what} have shape {x.shape}, one axis fewer than the model's Conv expects, so it would slide "
                "across the rows of a batch. If the channel axis is missing, add it: x[..., None], with a Conv "
                "of 1 input channel."
            )


def _check_ids(what: str, x: np.ndarray, count: int) -> None:
    if found := find_first(x, lambda ids: (ids >= count) | (ids < -count)):
        raise DataError(
            f"The {what} have the id {found[0]} at {found[1]}, but the model's embedding holds the ids 0 to "
            f"{count - 1}. Build it with {max(int(np.max(x)) + 1, count)} entries, or renumber the ids from 0."
        )
    if found := find_first(x, lambda ids: ids < 0):
        warn(f"The {what} have the id {found[0]} at {found[1]}, which an embedding reads as id {found[0] + count}.")
