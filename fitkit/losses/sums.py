"""From a function's values to a batch's sum, in float32 at least."""

from typing import Any

import jax
import jax.numpy as jnp

from fitkit.errors import ShapeError

_ROWS_PER_SUM = 1024


def count_of(tree: Any) -> int:
    """The rows of a batch."""
    return jax.tree.leaves(tree)[0].shape[0]


def as_float(values: Any) -> jax.Array:
    values = jnp.asarray(values)
    return values.astype(jnp.result_type(values.dtype, jnp.float32))


def per_row(what: str, values: Any, rows: int) -> jax.Array:
    """Average all axes but the first. A scalar stays one: it is the batch's mean."""
    if not (hasattr(values, "shape") or isinstance(values, int | float)):
        raise TypeError(f"{what} returned a {type(values).__name__}, but it must return one number per row.")
    values = as_float(values)
    if values.ndim and len(values) != rows:
        raise ShapeError(
            f"{what} returned shape {values.shape} for a batch of {rows} rows. "
            f"It must return one value per row, ({rows},), or their mean."
        )
    return values.mean(tuple(range(1, values.ndim))) if values.ndim > 1 else values


def accurate_sum(values: jax.Array) -> jax.Array:
    """Sum over the first axis in blocks, so that float32 rounding does not grow with the batch."""
    while len(values) > _ROWS_PER_SUM:
        values = jnp.pad(values, [(0, -len(values) % _ROWS_PER_SUM)] + [(0, 0)] * (values.ndim - 1))
        values = jax.lax.optimization_barrier(values.reshape(-1, _ROWS_PER_SUM, *values.shape[1:]).sum(1))
    return values.sum(0)


def weighted_sum(what: str, values: jax.Array, weights: jax.Array | None, rows: int) -> jax.Array:
    """Sum the result of `per_row` over the batch. Rows of weight 0 count for nothing."""
    if weights is None:
        return accurate_sum(values) if values.ndim else values * rows
    if values.ndim == 0:
        raise ShapeError(
            f"{what} returns one number for the whole batch, so the row weights cannot be applied. "
            "Return one value per row: leave out the final mean."
        )
    return accurate_sum(jnp.where(weights > 0, values * weights, 0))
