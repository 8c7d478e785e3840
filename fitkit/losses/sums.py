"""Reduces the values of a loss or a metric to a batch's sum, in float32 or wider."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fitkit.base.trees import PyTree
from fitkit.errors import ShapeError

_ROWS_PER_BLOCK = 1024


def count_of(tree: PyTree) -> int:
    """Return the number of rows in a batch. Scalars, which a model's outputs may include, have none."""
    return next(leaf.shape[0] for leaf in jax.tree.leaves(tree) if leaf.shape)


def with_row_count(tree: PyTree, rows: int) -> PyTree:
    """Return the shapes that a batch would have with another number of rows."""

    def spec(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]) if leaf.shape else (), leaf.dtype)

    return jax.tree.map(spec, tree)


def for_every_row(tree: PyTree, rows: int) -> PyTree:
    """Return a model's outputs with each scalar repeated for every row of its batch."""
    return jax.tree.map(lambda leaf: leaf if leaf.shape else jnp.broadcast_to(leaf, (rows,)), tree)


def as_float(values: ArrayLike) -> jax.Array:
    """Return `values` as float32, unless they are wider floats already."""
    array = jnp.asarray(values)
    return array.astype(jnp.result_type(array.dtype, jnp.float32))


def along_rows(row_values: jax.Array, like: jax.Array) -> jax.Array:
    """Reshape one value per row so that it broadcasts over the other axes of `like`."""
    trailing_ones = (1,) * (like.ndim - 1)
    return row_values.reshape(-1, *trailing_ones)


def per_row(what: str, values: ArrayLike, rows: int) -> jax.Array:
    """Return the mean over all axes but the first. A scalar is taken to be the batch's mean, and stays a scalar.

    Args:
        what: The loss or metric that gave the values, as the subject of an error message.
        values: What it returned.
        rows: The number of rows in the batch.
    """
    if not (hasattr(values, "shape") or isinstance(values, int | float)):
        raise TypeError(f"{what} returned a {type(values).__name__}, but it must return one number per row.")
    array = as_float(values)
    if array.ndim > 0 and len(array) != rows:
        raise ShapeError(
            f"{what} returned shape {array.shape} for a batch of {rows} rows. "
            f"It must return one value per row, ({rows},), or their mean."
        )
    if array.ndim <= 1:
        return array
    return array.mean(tuple(range(1, array.ndim)))


def accurate_sum(values: jax.Array) -> jax.Array:
    """Sum over the first axis in blocks, so that float32's rounding error does not grow with the batch."""
    while len(values) > _ROWS_PER_BLOCK:
        missing_rows = -len(values) % _ROWS_PER_BLOCK
        padded = jnp.pad(values, [(0, missing_rows)] + [(0, 0)] * (values.ndim - 1))
        block_sums = padded.reshape(-1, _ROWS_PER_BLOCK, *padded.shape[1:]).sum(1)
        # Without the barrier, the compiler may merge the two sums into one.
        values = jax.lax.optimization_barrier(block_sums)
    return values.sum(0)


def weighted_sum(what: str, values: jax.Array, weights: jax.Array | None, rows: int) -> jax.Array:
    """Sum the result of `per_row` over the batch. A row of weight 0 adds nothing, even if its value is NaN.

    Args:
        what: The loss or metric that gave the values, as the subject of an error message.
        values: One value for each row, or their mean.
        weights: One weight for each row, or None if all are 1.
        rows: The number of rows in the batch.
    """
    is_batch_mean = values.ndim == 0
    if weights is None:
        return values * rows if is_batch_mean else accurate_sum(values)
    if is_batch_mean:
        raise ShapeError(
            f"{what} returns one number for the whole batch, so the row weights cannot be applied. "
            "Return one value per row: leave out the final mean."
        )
    return accurate_sum(jnp.where(weights > 0, values * weights, 0))
