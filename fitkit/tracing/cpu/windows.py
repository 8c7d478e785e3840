"""A sliding window as a list of strided slices, which XLA fuses and vectorises."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

Sizes = Sequence[int]
Padding = Sequence[tuple[int, int]]


def padded(x: jax.Array, value: Any, padding: Padding, dilation: Sizes | None = None) -> jax.Array:
    steps = dilation or [1] * x.ndim
    config = [(low, high, step - 1) for (low, high), step in zip(padding, steps, strict=True)]
    if not any(map(any, config)):
        return x
    # Without the barrier every slice would repeat the padding's bounds checks.
    return lax.optimization_barrier(lax.pad(x, np.array(value, x.dtype), config))


def taps(x: jax.Array, window: Sizes, strides: Sizes, dilation: Sizes | None = None) -> list[jax.Array]:
    """For each place in the window, in row-major order, its value in all the windows."""
    gaps = np.array(dilation or [1] * x.ndim)
    reach = (np.array(x.shape) - 1 - (np.array(window) - 1) * gaps) // strides * strides + 1
    starts = (gaps * place for place in np.ndindex(*window))
    return [lax.slice(x, start.tolist(), (start + reach).tolist(), tuple(strides)) for start in starts]
