"""Scoring a padded batch, so that each real position counts once and the padding never does."""

import jax
import jax.numpy as jnp

from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.data.ragged.outputs import Extent, Extents
from fitkit.data.ragged.padding import Padding
from fitkit.losses.results import RowLosses, Weighted, checked_arrays, weighted_row_means
from fitkit.losses.sums import as_float


def target_mask(batch: Rows, target_name: str) -> jax.Array | None:
    """Return which positions of a target are real, or None if it was not padded."""
    if batch.padding is None or (axis := batch.padding.axis_of(target_name)) is None:
        return None
    return batch.padding.mask(axis)


def shared_mask(batch: Rows, target_name: str, output_extents: PyTree) -> jax.Array | None:
    """Return which positions are real, if an output and its target have an entry for each of the same ones."""
    if batch.padding is None or (axis := batch.padding.axis_of(target_name)) is None:
        return None
    return batch.padding.mask(axis) if set(jax.tree.leaves(output_extents)) == {Extent(axis)} else None


def positions_as_rows(tree: PyTree, mask: jax.Array) -> PyTree:
    """Return arrays of shape (rows, width, ...) with a row for each position, and zeros where it is padding."""

    def flatten(array: jax.Array) -> jax.Array:
        real = jnp.where(_along_positions(mask, array), array, jnp.zeros((), array.dtype))
        return real.reshape(mask.size, *array.shape[2:])

    return jax.tree.map(flatten, tree)


def weights_of_positions(row_weights: jax.Array | None, mask: jax.Array) -> jax.Array:
    """Return the weight of each row that `positions_as_rows` makes."""
    return (as_float(mask) if row_weights is None else row_weights[:, None] * mask).ravel()


def joined_into_rows(of_positions: RowLosses, mask: jax.Array) -> RowLosses:
    """Return each row's mean loss and total weight, given those of `positions_as_rows`."""
    weights = as_float(mask)
    if of_positions.row_weights is not None:
        weights *= of_positions.row_weights.reshape(mask.shape)
    return weighted_row_means(of_positions.losses.reshape(mask.shape), weights)


def without_gradients_at_padding(outputs: PyTree, extents: PyTree, padding: Padding) -> PyTree:
    """Return the same outputs, but such that a NaN which a user's loss makes of the padding reaches no weight."""

    def guard(array: jax.Array, extent: Extent) -> jax.Array:
        if extent.axis is None:
            return array
        return jnp.where(_along_positions(extent.mask(padding, array), array), array, jax.lax.stop_gradient(array))

    return jax.tree.map(guard, outputs, extents)


def weighted_by_position(what: str, result: PyTree, padding: Padding | None, extents: Extents) -> PyTree:
    """Return a user's result as a `Weighted` without the padding, if it has a value for each position.

    Args:
        what: The function, as the subject of an error message. It also tells this result from all others.
        result: Values, or a `Weighted`.
        padding: The batch's padding. With None, the result is returned as it is.
        extents: Knows which arrays follow the positions.
    """
    if padding is None or not (isinstance(result, Weighted) or hasattr(result, "shape")):
        return result
    values, weights = checked_arrays(what, result) if isinstance(result, Weighted) else (as_float(result), None)
    extent = extents.of(what, values, padding)
    if extent.axis is None:
        return result
    mask = extent.mask(padding, values)
    if weights is None:
        return Weighted(values.mean(tuple(range(2, values.ndim))), mask)
    return Weighted(values, jnp.where(_along_positions(mask, weights), weights, 0))


def _along_positions(mask: jax.Array, like: jax.Array) -> jax.Array:
    return mask.reshape(*mask.shape, *(1,) * (like.ndim - 2))
