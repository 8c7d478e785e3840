"""The rules for max pooling and its gradient.

Each takes the operands and parameters of the primitive that it replaces, and returns None where it does not apply.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from fitkit.tracing.cpu.windows import Padding, Sizes, padded, taps

_MAX_TAPS = 32

# Taps are numbered from 0. These two stand for no tap, and must not equal each other either.
_NO_WINDOW = -1
_OUTSIDE_WINDOW = -2


def max_pool(
    x: jax.Array,
    *,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Padding,
    base_dilation: Sizes,
    window_dilation: Sizes,
) -> jax.Array | None:
    """Compute `reduce_window_max` as the elementwise maximum of the window's taps."""
    if not _is_worthwhile(x, window_dimensions) or max(base_dilation) > 1:
        return None
    views = taps(padded(x, -np.inf, padding), window_dimensions, window_strides, window_dilation)
    return functools.reduce(lax.max, views)


def max_pool_gradient(
    gradient: jax.Array,
    x: jax.Array,
    *,
    select_prim: core.Primitive,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Padding,
) -> jax.Array | None:
    """Compute `select_and_scatter_add`, which sends each window's gradient to the element that was its maximum."""
    if select_prim is not lax.ge_p or not _is_worthwhile(x, window_dimensions):
        return None
    views = taps(padded(x, -np.inf, padding), window_dimensions, window_strides)
    winners = lax.optimization_barrier(_winning_taps(views))
    spread = _send_to_winners(gradient, winners, window_dimensions, window_strides)

    # The result so far starts where the padding does, and ends with the last window's cells. Fit it to `x`.
    adjustments = [
        (-low, size + low - spread_size, 0)
        for size, spread_size, (low, _) in zip(x.shape, spread.shape, padding, strict=True)
    ]
    return lax.pad(spread, np.zeros((), x.dtype), adjustments)


def _is_worthwhile(x: jax.Array, window: Sizes) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and 1 < math.prod(window) <= _MAX_TAPS


def _winning_taps(views: list[jax.Array]) -> jax.Array:
    """Return, for each window, the number of the tap that holds its maximum."""
    best = views[0]
    winners = jnp.zeros(best.shape, np.int8)
    for tap, view in enumerate(views[1:], start=1):
        stays_best = best >= view  # This is XLA's own test, so ties and NaN choose the same tap.
        winners = lax.select(stays_best, winners, lax.full_like(winners, tap))
        best = lax.select(stays_best, best, view)
    return winners


def _send_to_winners(gradient: jax.Array, winners: jax.Array, window: Sizes, strides: Sizes) -> jax.Array:
    """Return the gradient of the padded input, by comparing tap numbers where XLA would scatter.

    The input is cut into cells of one stride, so that each axis becomes two: the cell, and the offset within it.
    A cell lies in `overlaps` windows along each axis. From each of those, an element gets the window's gradient if
    its tap in that window is the winner.
    """
    overlaps = [math.ceil(size / stride) for size, stride in zip(window, strides, strict=True)]
    margins = [(count - 1, count - 1) for count in overlaps]
    unit_strides = [1] * len(window)
    shifted_gradients = taps(padded(gradient, 0, margins), overlaps, unit_strides)
    shifted_winners = taps(padded(winners, _NO_WINDOW, margins), overlaps, unit_strides)

    cell_counts = shifted_gradients[0].shape
    per_cell_shape = [size for count in cell_counts for size in (count, 1)]
    terms = []
    for shift, window_gradient, winner in zip(np.ndindex(*overlaps), shifted_gradients, shifted_winners, strict=True):
        cells_into_window = [count - 1 - step for count, step in zip(overlaps, shift, strict=True)]
        tap_numbers = _tap_numbers_in_cell(cells_into_window, window, strides)
        is_winner = winner.reshape(per_cell_shape) == tap_numbers
        terms.append(jnp.where(is_winner, window_gradient.reshape(per_cell_shape), 0))
    input_shape = [count * stride for count, stride in zip(cell_counts, strides, strict=True)]
    return functools.reduce(lax.add, terms).reshape(input_shape)


def _tap_numbers_in_cell(cells_into_window: Sizes, window: Sizes, strides: Sizes) -> jax.Array:
    """Return the tap number of each element of a cell, in a window that starts this many cells before it."""
    shape = [size for stride in strides for size in (1, stride)]
    numbers = jnp.zeros(shape, np.int32)
    is_inside = jnp.ones(shape, bool)
    for axis, size in enumerate(window):
        if size > 1 or strides[axis] > 1:
            offset_in_cell = lax.broadcasted_iota(np.int32, shape, 2 * axis + 1)
            offset_in_window = offset_in_cell + cells_into_window[axis] * strides[axis]
            numbers = numbers * size + offset_in_window
            is_inside = is_inside & (offset_in_window < size)
    return jnp.where(is_inside, numbers, _OUTSIDE_WINDOW).astype(np.int8)
