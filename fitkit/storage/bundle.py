"""One checkpoint's folder: arrays through Orbax, and a manifest with our own checksums. The only Orbax import."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit import jsontext
from fitkit.storage.encoding import dtype_name
from fitkit.storage.files import draft_beside, flush_to_disk

VERSION = 1
_MANIFEST, _STATE, _ARRAYS = "manifest.json", "state.json", "arrays"
# Orbax takes milliseconds for each array, and refuses empty ones, so small arrays travel as one run of bytes.
_LEAST_BYTES_APART = 1 << 20
_ORBAX_RECEIPT = "commit_success.txt"


class DamagedError(Exception):
    """What is on disk is not what was written."""


def orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _checkpointer() -> Any:
    """Of this process alone. By default Orbax would wait for all the others."""
    rank, own = jax.process_index(), {}
    if jax.process_count() > 1:
        options = {"primary_host": rank, "active_processes": {rank}, "barrier_sync_key_prefix": f"fitkit{rank}"}
        own = {"multiprocessing_options": orbax().options.MultiprocessingOptions(**options)}
    return orbax().Checkpointer(orbax().PyTreeCheckpointHandler(**own), **own)


def write(path: Path, about: dict[str, Any], state: Any, arrays: list[np.ndarray]) -> None:
    """The folder appears, by one rename, only when all of it is on the disk. Call it outside the main thread."""
    draft = draft_beside(path)
    try:
        draft.mkdir(parents=True)
        is_apart = [array.nbytes >= _LEAST_BYTES_APART for array in arrays]
        tree = {
            str(i): np.frombuffer(array.data if array.dtype.kind in "biufc" else array.tobytes(), np.uint8)
            for i, array in enumerate(arrays)
            if is_apart[i]
        }
        small = b"".join(array.tobytes() for array, apart in zip(arrays, is_apart, strict=True) if not apart)
        with _checkpointer() as checkpointer:
            checkpointer.save(draft / _ARRAYS, {**tree, "small": np.frombuffer(small + b"\0", np.uint8)})
        if (receipt := draft / _ARRAYS / _ORBAX_RECEIPT).exists():
            # Orbax notes the absolute path here, which a shared run should not show.
            receipt.write_text("Written whole.\n")
        layout = [[dtype_name(array.dtype), array.shape] for array in arrays]
        (draft / _STATE).write_text(json.dumps({"arrays": layout, "state": state}))
        files = {
            file.relative_to(draft).as_posix(): _file_checksum(file) for file in draft.rglob("*") if file.is_file()
        }
        fields = {"about": about, "files": files}
        checksum = _checksum({"format": "fitkit.checkpoint", "version": VERSION, **fields})
        (draft / _MANIFEST).write_text(jsontext.dump("checkpoint", VERSION, {**fields, "checksum": checksum}, indent=1))
        for item in (*draft.rglob("*"), draft):
            flush_to_disk(item)
        draft.rename(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_manifest(path: Path) -> dict[str, Any]:
    """A version that is newer than ours is a ValueError, not damage: it must not be passed over."""
    try:
        text = (path / _MANIFEST).read_text()
        document = json.loads(text)
        is_whole = document.pop("checksum") == _checksum(document)
        is_newer = document["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedError(f"{_MANIFEST} cannot be read: {error}") from error
    # A flipped bit in the version must not pass for a newer format: with ours put back, the checksum would hold.
    was_flipped = is_newer and (document["version"] ^ VERSION).bit_count() == 1 and not is_whole
    if not is_whole and (was_flipped or not is_newer):
        raise DamagedError(f"{_MANIFEST} does not match its checksum")
    return jsontext.load("checkpoint", VERSION, text)


def read(path: Path) -> tuple[Any, list[np.ndarray]]:
    """Check every file before Orbax sees it: Orbax restores flipped bits silently."""
    for name, checksum in read_manifest(path)["files"].items():
        if not (path / name).is_file() or _file_checksum(path / name) != checksum:
            raise DamagedError(f"{name} is missing or does not match its checksum")
    stored = json.loads((path / _STATE).read_text())

    def restore() -> Any:
        with _checkpointer() as checkpointer:
            return checkpointer.restore(path / _ARRAYS)

    with ThreadPoolExecutor(1) as thread:  # Orbax would clear this thread's event loop.
        tree = thread.submit(restore).result()
    arrays, offset = [], 0
    for index, (name, shape) in enumerate(stored["arrays"]):
        dtype = jnp.dtype(name)
        if (data := tree.pop(str(index), None)) is None:
            size = dtype.itemsize * int(np.prod(shape))
            data, offset = tree["small"][offset : offset + size], offset + size
        arrays.append(np.array(data).view(dtype).reshape(shape))
    return stored["state"], arrays
