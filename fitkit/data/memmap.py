"""Memory-mapped arrays, whose rows stay on disk until a batch needs them."""

import math
import mmap
from typing import Any

import numpy as np


class Selection:
    """Some rows of a memory-mapped array, which stand in for an array without being read.

    Indexing a memory map with a list of rows would load them all. A selection reads its rows only when it is indexed
    itself, or passed to `np.asarray`.
    """

    _array: np.ndarray
    _rows: np.ndarray

    def __init__(self, array: "np.ndarray | Selection", rows: np.ndarray) -> None:
        if isinstance(array, Selection):
            self._array = array._array
            self._rows = array._rows[rows]
        else:
            self._array = array
            self._rows = rows
        self.dtype = self._array.dtype
        self.shape = (len(rows), *self._array.shape[1:])
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        """Read the chosen rows, and then apply any indices of the other axes."""
        row_key, *other_keys = key if isinstance(key, tuple) else (key,)
        rows = self._rows[row_key]
        row_axes = [slice(None)] * rows.ndim
        return self._array[rows][(*row_axes, *other_keys)]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"Selection({self.dtype}{list(self.shape)} of a memory-mapped array)"


def is_on_disk(array: object) -> bool:
    """Return whether an array is a memory map, a view of one or a `Selection`."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, mmap.mmap | Selection)
