"""The file of an export: the bytes of `jax.export`, and after them any preparation, which JAX's reader ignores."""

import os
from pathlib import Path

from fitkit.base import jsontext
from fitkit.base.files import write_ours
from fitkit.base.jsontext import JsonValue
from fitkit.errors import CheckpointError

# How the name of the exported function begins.
MARK = "fitkit_export_v"

_VERSION = 1
# A file with a preparation ends with JSON, then the length of that, and then this.
_END = b"fitkit.export"
_LENGTH_BYTES = 8


def write_export(path: Path, function: bytes, preparation: JsonValue) -> None:
    """Write a serialised function atomically, with the stored form of the model's preparation if it has one."""
    trailer = b""
    if preparation is not None:
        text = jsontext.dump("export", _VERSION, {"prepare": preparation}).encode()
        trailer = text + len(text).to_bytes(_LENGTH_BYTES, "little") + _END
    write_ours(path, "an export of fitkit's", is_an_export, lambda draft: draft.write_bytes(function + trailer))


def is_an_export(path: Path) -> bool:
    """Return whether a path is that of a file which fitkit has exported."""
    return path.is_file() and MARK.encode() in path.read_bytes()


def stored_preparation(path: Path) -> JsonValue:
    """Return the preparation at the end of an export, or None if the path has none there."""
    end_size = _LENGTH_BYTES + len(_END)
    if not path.is_file() or path.stat().st_size < end_size:
        return None
    with path.open("rb") as file:
        text_end = file.seek(-end_size, os.SEEK_END)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if file.read() != _END:
            return None
        text_start = file.seek(max(0, text_end - length))
        text = file.read(text_end - text_start)
    try:
        return jsontext.load("export", _VERSION, text.decode())["prepare"]
    except ValueError as error:
        raise CheckpointError(f"The preparation in {path} cannot be read: {error}", path) from error
