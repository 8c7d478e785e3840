"""One checkpoint's folder: its arrays as raw bytes, its state as JSON, and a manifest with their checksums."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.base import jsontext
from fitkit.base.files import draft_beside, flush_to_disk
from fitkit.parallel.codec import dtype_from, dtype_name
from fitkit.storage import checkpoint_v1 as bundle_v1

VERSION = 2
_MANIFEST, _STATE, _ARRAYS = "manifest.json", "state.json", "arrays.bin"


class DamagedError(Exception):
    """What is on disk is not what was written."""


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, about: dict[str, Any], state: Any, arrays: list[np.ndarray]) -> None:
    """Write a checkpoint. Its folder appears, by one rename, only when all of it is on the disk."""
    draft = draft_beside(path)
    try:
        draft.mkdir(parents=True)
        with (draft / _ARRAYS).open("wb") as file:
            file.writelines(map(_bytes_of, arrays))
        layout = [[dtype_name(array.dtype), array.shape] for array in arrays]
        (draft / _STATE).write_text(json.dumps({"arrays": layout, "state": state}))
        fields = {"about": about, "files": {name: _file_checksum(draft / name) for name in (_ARRAYS, _STATE)}}
        checksum = _checksum({"format": "fitkit.checkpoint", "version": VERSION, **fields})
        (draft / _MANIFEST).write_text(jsontext.dump("checkpoint", VERSION, {**fields, "checksum": checksum}, indent=1))
        for item in (*draft.iterdir(), draft):
            flush_to_disk(item)
        draft.rename(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest's fields. A newer version is a ValueError, not damage, since it must not be passed over."""
    try:
        text = (path / _MANIFEST).read_text()
        document = json.loads(text)
        checksum = document.pop("checksum")
        is_newer = document["version"] > VERSION
        # A damaged version number must not pass for a newer format. With the true one put back, the checksum holds.
        was_flipped = any(
            (document["version"] ^ version).bit_count() == 1 and checksum == _checksum({**document, "version": version})
            for version in range(1, VERSION + 1)
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedError(f"{_MANIFEST} cannot be read: {error}") from error
    if was_flipped or not (is_newer or checksum == _checksum(document)):
        raise DamagedError(f"{_MANIFEST} does not match its checksum")
    return jsontext.load("checkpoint", VERSION, text)


def read(path: Path) -> tuple[Any, list[np.ndarray]]:
    """Return a checkpoint's encoded state and its arrays, once every file has matched its checksum."""
    checksums = read_manifest(path)["files"]
    for name, checksum in checksums.items():
        if not (path / name).is_file() or _file_checksum(path / name) != checksum:
            raise DamagedError(f"{name} is missing or does not match its checksum")
    stored = json.loads((path / _STATE).read_text())
    layout = [(dtype_from(name), shape) for name, shape in stored["arrays"]]
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layout]
    if _ARRAYS in checksums:
        with (path / _ARRAYS).open("rb") as file:
            buffers = [np.fromfile(file, np.uint8, size) for size in sizes]
    else:
        buffers = bundle_v1.read_buffers(path, sizes)
    arrays = [buffer.view(dtype).reshape(shape) for buffer, (dtype, shape) in zip(buffers, layout, strict=True)]
    return stored["state"], arrays
