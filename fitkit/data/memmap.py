"""Arrays that stay on disk."""

import math
import mmap
from typing import Any

import numpy as np


class Selection:
    """Some rows of a memory-mapped array. They are read when it is indexed, or passed to `np.asarray`."""

    _array: np.ndarray
    _rows: np.ndarray

    def __init__(self, array: Any, rows: np.ndarray) -> None:
        self._array, self._rows = (array._array, array._rows[rows]) if isinstance(array, Selection) else (array, rows)
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        chosen = self._rows[rows]
        return self._array[chosen][(*[slice(None)] * chosen.ndim, *rest)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"Selection({self.dtype}{list(self.shape)} of a memory-mapped array)"


def is_on_disk(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap | Selection)
