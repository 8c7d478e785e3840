"""Recognising the same row in two datasets, whichever way each of them was built."""

import numpy as np

from fitkit.base.trees import named_arrays
from fitkit.data.dataset import Dataset, has_sets
from fitkit.data.ragged.array import Ragged
from fitkit.data.source_dataset import SourceDataset

_VALUES_PER_PIECE = 1 << 18
_MOST_VALUES_OF_A_ROW = 256


def row_keys(data: object) -> np.ndarray:
    """Return a number for each row, which equal rows share. There are none for data that cannot be read twice."""
    if isinstance(data, SourceDataset):
        return data.row_keys().astype(np.uint64)
    if not isinstance(data, Dataset) or has_sets(data):
        return np.empty(0, np.uint64)
    keys = np.zeros(len(data), np.uint64)
    for array in named_arrays(data.x, data.y).values():
        if array.size:
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + _keys_of(array)
    return keys


def _keys_of(array: np.ndarray | Ragged) -> np.ndarray:
    if isinstance(array, Ragged) or array.dtype.kind in "USO":
        return np.array([hash(str(row) if np.ndim(row) == 0 else row.tobytes()) for row in array]).astype(np.uint64)
    width = max(1, array.size // len(array))
    columns = slice(None, None, -(-width // _MOST_VALUES_OF_A_ROW) | 1)
    factors = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64)[columns] | np.uint64(1)
    step = max(1, _VALUES_PER_PIECE // width)
    pieces = []
    for start in range(0, len(array), step):
        piece = np.asarray(array[start : start + step])
        values = np.ascontiguousarray(piece.reshape(len(piece), -1)[:, columns].real, np.float32)
        pieces.append(values.view(np.uint32) @ factors)
    return np.concatenate(pieces)
