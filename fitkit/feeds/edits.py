"""Noticing that a user's arrays were edited in place, as a callback may do between two epochs."""

import zlib

import numpy as np

from fitkit.data.dataset import Dataset, arrays_of
from fitkit.data.memmap import is_read_on_demand
from fitkit.data.ragged.array import values_of

# Large arrays are summed in tables of this shape, which is several times faster than a CRC. The width is prime, so that
# moving rows changes the sums. The height is odd, so that flipping every sign does.
_TABLE_SHAPE = (255, 509)
_WORD_BYTES = 8
_TABLE_BYTES = _TABLE_SHAPE[0] * _TABLE_SHAPE[1] * _WORD_BYTES
_BYTES_PER_COPY = 4 * _TABLE_BYTES


def digest_of(data: Dataset) -> int:
    """Return a number that changes when the data's arrays do. Those of which no copy is ever kept are not read."""
    digest = 0
    for array in map(values_of, arrays_of(data).values()):
        if is_read_on_demand(array):
            continue
        if array.flags.forc:
            digest = _add_bytes(array.ravel(order="K"), digest)
            continue
        rows_per_copy = max(1, _BYTES_PER_COPY * len(array) // array.nbytes)
        for start in range(0, len(array), rows_per_copy):
            digest = _add_bytes(np.ascontiguousarray(array[start : start + rows_per_copy]).ravel(), digest)
    return digest


def _add_bytes(values: np.ndarray, digest: int) -> int:
    raw = values.view(np.uint8)
    in_tables = len(raw) - len(raw) % _TABLE_BYTES
    sums = raw[:in_tables].view(np.uint64).reshape(-1, *_TABLE_SHAPE).sum(axis=1)
    return zlib.crc32(raw[in_tables:].data, zlib.crc32(sums.tobytes(), digest))
