"""Measuring how much of an update is rounded away when it is added to a weight of 16 bits or fewer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fitkit.adapters.base import Leaf
from fitkit.losses.sums import as_float

# The columns of what `measure_rounding` returns: the sums of the absolute values of the updates that changed their
# weights, of those that did not, and of the weights.
ROUNDING_COLUMNS = ("applied", "lost", "magnitude")


def narrow_indices(params: Sequence[Leaf]) -> list[int]:
    """Return the indices of the parameters that have fewer bits than float32."""
    return [index for index, param in enumerate(params) if param.dtype.itemsize < 4]


def measure_rounding(params: Sequence[jax.Array], updates: Sequence[jax.Array]) -> jax.Array | None:
    """Return a table with a row for each of `narrow_indices`, or None if there are none."""
    rows = []
    for index in narrow_indices(params):
        limits = jnp.finfo(params[index].dtype)
        param = as_float(params[index])
        update = as_float(updates[index])
        # The compiler may leave out a cast to the narrow type and back, but never this.
        is_lost = jax.lax.reduce_precision(param + update, limits.nexp, limits.nmant) == param
        parts = (jnp.where(is_lost, 0, update), jnp.where(is_lost, update, 0), param)
        rows.append(jnp.stack([abs(part).sum().astype(jnp.float32) for part in parts]))
    return jnp.stack(rows) if rows else None


def no_rounding(params: Sequence[Leaf]) -> jax.Array | None:
    """Return what stands for the result of `measure_rounding` in a step that is not applied."""
    count = len(narrow_indices(params))
    return jnp.zeros((count, len(ROUNDING_COLUMNS)), jnp.float32) if count else None
