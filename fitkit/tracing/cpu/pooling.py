"""Max pooling and its gradient. A rule returns None where it does not apply."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.tracing.cpu.windows import Padding, Sizes, padded, taps

_MOST_TAPS = 32


def _is_worthwhile(x: jax.Array, window: Sizes) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and 1 < math.prod(window) <= _MOST_TAPS


def max_pool(
    x: jax.Array,
    *,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Padding,
    base_dilation: Sizes,
    window_dilation: Sizes,
) -> jax.Array | None:
    if not _is_worthwhile(x, window_dimensions) or max(base_dilation) > 1:
        return None
    views = taps(padded(x, -np.inf, padding), window_dimensions, window_strides, window_dilation)
    return functools.reduce(lax.max, views)


def max_pool_gradient(
    gradient: jax.Array,
    x: jax.Array,
    *,
    select_prim: Any,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Padding,
) -> jax.Array | None:
    if select_prim is not lax.ge_p or not _is_worthwhile(x, window_dimensions):
        return None
    best, *others = taps(padded(x, -np.inf, padding), window_dimensions, window_strides)
    winners = jnp.zeros(best.shape, np.int8)
    for number, view in enumerate(others, 1):
        stays = best >= view  # XLA's own test, so ties and NaN choose the same place.
        winners, best = lax.select(stays, winners, lax.full_like(winners, number)), lax.select(stays, best, view)
    spread = _spread(gradient, lax.optimization_barrier(winners), window_dimensions, window_strides)
    crop = [(-low, size + low - have, 0) for size, have, (low, _) in zip(x.shape, spread.shape, padding, strict=True)]
    return lax.pad(spread, np.zeros((), x.dtype), crop)


def _spread(gradient: jax.Array, winners: jax.Array, window: Sizes, strides: Sizes) -> jax.Array:
    """Send each window's gradient to its winner, by comparing where XLA would scatter.

    The input is seen as cells of one stride. A cell lies in `overlaps` windows along each axis.
    """
    overlaps = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    margins, ones = [(count - 1, count - 1) for count in overlaps], [1] * len(window)
    gradients, winners_by_shift = (
        taps(padded(a, fill, margins), overlaps, ones) for a, fill in ((gradient, 0), (winners, -1))
    )
    cells = gradients[0].shape
    by_cell = [size for count in cells for size in (count, 1)]
    within_cell = [size for stride in strides for size in (1, stride)]
    terms = []
    for shift, part, winner in zip(np.ndindex(*overlaps), gradients, winners_by_shift, strict=True):
        number, inside = jnp.zeros(within_cell, np.int32), jnp.ones(within_cell, bool)
        for axis, size in enumerate(window):
            if size > 1 or strides[axis] > 1:
                place = lax.broadcasted_iota(np.int32, within_cell, 2 * axis + 1)
                place += (overlaps[axis] - 1 - shift[axis]) * strides[axis]
                number, inside = number * size + place, inside & (place < size)
        number = jnp.where(inside, number, -2).astype(np.int8)
        terms.append(jnp.where(winner.reshape(by_cell) == number, part.reshape(by_cell), 0))
    return functools.reduce(lax.add, terms).reshape([n * stride for n, stride in zip(cells, strides, strict=True)])
