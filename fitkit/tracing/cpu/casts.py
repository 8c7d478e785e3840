"""Leaving out the casts to bfloat16 and back around a convolution, which the CPU computes in float32 anyway.

Each cast is a pass over an array. Without it, values are only more precise, as they are wherever XLA drops such a pair.
Other round trips stay, since a model may round on purpose.
"""

import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class _Origin(NamedTuple):
    """The float32 array of which another is the rounded copy."""

    wide: jax.Array
    is_convolved: bool


# By the `id` of the rounded copy. An entry goes when that copy does.
_ORIGINS: dict[int, _Origin] = {}


def cast(
    x: jax.Array, *, new_dtype: np.dtype, weak_type: bool, sharding: jax.NamedSharding | None = None
) -> jax.Array | None:
    """Compute a `convert_element_type` between float32 and bfloat16, or return None to leave it."""
    if x.ndim < 3 or weak_type or sharding is not None:  # A convolution has at least three axes.
        return None
    if x.dtype == jnp.float32 and new_dtype == jnp.bfloat16:
        return narrowed(x, new_dtype, is_convolved=False)
    origin = _ORIGINS.get(id(x))
    if origin is not None and origin.is_convolved and new_dtype == jnp.float32:
        return origin.wide
    return None


def narrowed(x: jax.Array, dtype: np.dtype, *, is_convolved: bool) -> jax.Array:
    """Return `x` in `dtype`, and remember `x` if that is bfloat16. `is_convolved` says that a convolution gave `x`."""
    result = x.astype(dtype)
    if x.dtype == jnp.float32 and dtype == jnp.bfloat16:
        _ORIGINS[id(result)] = _Origin(x, is_convolved)
        weakref.finalize(result, _ORIGINS.pop, id(result))
    return result


def widened(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Return an operand of a convolution in `dtype`, as it was before any rounding to bfloat16."""
    origin = _ORIGINS.get(id(x))
    return (x if origin is None else origin.wide).astype(dtype)
