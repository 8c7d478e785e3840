"""A sliding window as a list of strided slices, which XLA fuses and vectorizes.

A tap is one position within the window. A window of 3 by 3 has nine.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

# One number for each axis.
Sizes = Sequence[int]
# For each axis, how much to add before and after it. A negative amount crops.
Padding = Sequence[tuple[int, int]]


def padded(x: jax.Array, value: float, padding: Padding, dilation: Sizes | None = None) -> jax.Array:
    """Return `x` with `value` added around it and, if there is a dilation, between its elements."""
    dilation = dilation or [1] * x.ndim
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    if all(amounts == (0, 0, 0) for amounts in config):
        return x
    # Without the barrier every slice would repeat the padding's bounds checks.
    return lax.optimization_barrier(lax.pad(x, np.array(value, x.dtype), config))


def taps(x: jax.Array, window: Sizes, strides: Sizes, dilation: Sizes | None = None) -> list[jax.Array]:
    """Return a slice of `x` for each tap, in row-major order, which holds that tap's value in every window."""
    gaps = np.array(dilation or [1] * x.ndim)
    window_extent = (np.array(window) - 1) * gaps + 1
    last_window_start = (np.array(x.shape) - window_extent) // strides * strides
    slices = []
    for tap in np.ndindex(*window):
        start = gaps * tap
        stop = start + last_window_start + 1
        slices.append(lax.slice(x, start.tolist(), stop.tolist(), tuple(strides)))
    return slices
