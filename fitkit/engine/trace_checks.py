"""Inputs that a model accepts without complaint, but misreads."""

from typing import Any

import numpy as np
from jax.extend import core

from fitkit.data.arrays import find_first
from fitkit.errors import DataError, ShapeError, warn
from fitkit.jaxprs import equations, shape_of


def check_inputs(jaxpr: core.Jaxpr, batch: Any, what: str, x: np.ndarray) -> None:
    """`batch` is the variable of `jaxpr` that holds rows of `x`."""
    shape = batch.aval.shape
    _check_rows_stay_apart(jaxpr, shape, what, x)
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "_take" and equation.invars[1] is batch:
            table, result = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
            if result == (*shape, *table[1:]):
                _check_ids(what, x, table[0])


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
            f"{count - 1}. Build it with {max(int(x.max()) + 1, count)} entries, or renumber the ids from 0."
        )
    if found := find_first(x, lambda ids: ids < 0):
        warn(f"The {what} have the id {found[0]} at {found[1]}, which an embedding reads as id {found[0] + count}.")
