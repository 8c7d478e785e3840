"""Reading the safetensors format: the length of a JSON header, the header, and then each array's bytes.

The library's own reader returns no float8 to NumPy, opens no path that is not UTF-8, and refuses a whole file for one
dtype that is newer than the library.
"""

import json
import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from fitkit.base.jsontext import JsonValue
from fitkit.storage.stored_array import StoredArray, in_file

METADATA = "__metadata__"
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class HeaderEntry(NamedTuple):
    """The header's description of one array. Its offsets count bytes from the header's end."""

    start: int
    end: int
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


def read_header(file: BinaryIO) -> tuple[dict[str, str], list[HeaderEntry]]:
    """Return the metadata and the entries in file order. Raise a ValueError unless they account for every byte."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    data_bytes = os.fstat(file.fileno()).st_size - _LENGTH_BYTES - length
    if data_bytes < 0 or length > _MAX_HEADER_BYTES:
        raise ValueError("it does not begin with the length of a header")
    try:
        header = json.loads(file.read(length).decode())
        metadata = header.pop(METADATA, None) or {}
        if not all(isinstance(text, str) for text in metadata.values()):
            raise ValueError("its metadata is not text")
        entries = [_parse_entry(name, fields) for name, fields in header.items()]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is malformed: {error!r}") from error
    entries.sort()
    _check_offsets(entries, data_bytes)
    return metadata, entries


def open_arrays(path: Path) -> tuple[dict[str, str], dict[str, StoredArray]]:
    """Return the metadata, and the arrays in the order of their names. Only the header is read."""
    with path.open("rb") as file:
        metadata, entries = read_header(file)
        seen = os.fstat(file.fileno())
        data_start = file.tell()
    arrays = {entry.name: in_file(path, seen, data_start + entry.start, entry.shape, entry.dtype) for entry in entries}
    return metadata, dict(sorted(arrays.items()))


def _parse_entry(name: str, fields: dict[str, JsonValue]) -> HeaderEntry:
    if fields["dtype"] not in DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {fields['dtype']!r}")
    start, end = fields["data_offsets"]
    shape = tuple(fields["shape"])
    if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
        raise ValueError(f"the shape or the offsets of {name!r} are not whole numbers")
    return HeaderEntry(start, end, name, jnp.dtype(DTYPES[fields["dtype"]]), shape)


def _check_offsets(entries: list[HeaderEntry], data_bytes: int) -> None:
    """Raise a ValueError unless the sorted entries fill the rest of the file, with no gap or overlap."""
    position = 0
    for entry in entries:
        size = entry.dtype.itemsize * math.prod(entry.shape)
        if entry.start != position or entry.end - entry.start != size:
            raise ValueError(f"the offsets of {entry.name!r} do not match its shape")
        position = entry.end
    if position != data_bytes:
        raise ValueError(f"its header describes {position} bytes of arrays, but it has {data_bytes}")
