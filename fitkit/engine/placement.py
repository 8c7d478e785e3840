"""Getting rows to the device."""

import math
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import device_dtype
from fitkit.engine.forward import Rows

_ALIGNMENT = 64


def specs_for(rows: Rows, count: int) -> Rows:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((count, *array.shape[1:]), device_dtype(array)), rows)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that the CPU device takes over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def gather(rows: Rows, indices: np.ndarray) -> Rows:
    """One batch, read on the host."""
    return jax.tree.map(lambda array: array[indices].astype(device_dtype(array), copy=False), rows)


class Resident:
    """A whole split on the device, from which a call gathers by index.

    Its length is rounded up, so that sets of nearly one size, such as folds, share a program. The spare
    rows are never read.
    """

    def __init__(self, rows: Rows) -> None:
        grain = max(64, 1 << max(0, len(rows.x).bit_length() - 4))
        self._rows, self._placed = rows, None
        self.specs = specs_for(rows, -(-len(rows.x) // grain) * grain)

    def take(self, indices: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return device arrays, and where in them these rows are."""
        if self._placed is None:
            self._placed = jax.tree.map(self._place, self._rows, self.specs)
        assert self._placed is not None
        return self._placed, indices

    @staticmethod
    def _place(array: np.ndarray, spec: Any) -> jax.Array:
        padded = _aligned_empty(spec.shape, spec.dtype)
        padded[: len(array)] = array
        return jax.device_put(padded)
