"""The arrays that training does not change, which a run stores once for all of its checkpoints.

Each is a file of raw bytes in `checkpoints/frozen/`, named by its SHA-256. A checkpoint's manifest lists the names.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
from jax.typing import ArrayLike

from fitkit.base.files import DRAFT, flush_to_disk, replace_file
from fitkit.parallel.codec import raw_bytes

FOLDER = "frozen"
_LEAST_BYTES = 4096  # A file takes a block of the disk, so a smaller array is cheaper inside each checkpoint.
_BYTES_TO_TELL_APART = 64
_NAME = re.compile(r"[0-9a-f]{64}")


def digests_of(arrays: Sequence[np.ndarray], frozen: Iterable[np.ndarray]) -> dict[int, str]:
    """Return, by index, the digest of each of a checkpoint's arrays that has the bytes of a large frozen one.

    They are compared by content, since a callback's state may hold them again, as the best weights do.
    """
    by_identity = {id(array): _digest(array) for array in frozen if array.nbytes >= _LEAST_BYTES}
    known = set(by_identity.values())
    starts = {_start(array) for array in arrays if id(array) in by_identity}
    candidates = [index for index, array in enumerate(arrays) if starts and _start(array) in starts]
    digests = {index: by_identity.get(id(arrays[index])) or _digest(arrays[index]) for index in candidates}
    return {index: digest for index, digest in digests.items() if digest in known}


class FrozenFiles:
    """The folder of frozen arrays beside a run's checkpoints."""

    def __init__(self, checkpoints: Path) -> None:
        self.path = checkpoints / FOLDER

    def add(self, arrays: dict[str, np.ndarray]) -> None:
        """Write those of the arrays, which are given by their digests, whose files are missing or damaged."""
        lacking = {digest: array for digest, array in arrays.items() if not self._holds(digest, array)}
        for digest, array in lacking.items():
            self._write(digest, array)
        if lacking:
            flush_to_disk(self.path)
            flush_to_disk(self.path.parent)

    def read(self, digest: str, spares: Iterable[ArrayLike] = ()) -> np.ndarray | None:
        """Return an array's bytes, or None if its file is missing or damaged and none of `spares` has those bytes."""
        path = self.path / digest
        if path.is_file() and _digest(data := np.fromfile(path, np.uint8)) == digest:
            return data
        for spare in map(np.asarray, spares):
            if spare.nbytes >= _LEAST_BYTES and _digest(spare) == digest:
                self._write(digest, spare)
                return np.fromfile(path, np.uint8)
        return None

    def keep_only(self, digests: Collection[str]) -> None:
        """Remove all other arrays, and any half-written ones."""
        for path in self.path.glob("*"):
            if path.name not in digests and (_NAME.fullmatch(path.name) or DRAFT.fullmatch(path.name)):
                path.unlink()
        if self.path.is_dir() and not any(self.path.iterdir()):
            self.path.rmdir()

    def _holds(self, digest: str, array: np.ndarray) -> bool:
        path = self.path / digest
        return path.is_file() and np.array_equal(np.fromfile(path, np.uint8), raw_bytes(array))

    def _write(self, digest: str, array: np.ndarray) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        replace_file(self.path / digest, lambda draft: draft.write_bytes(raw_bytes(array)))


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(raw_bytes(array)).hexdigest()


def _start(array: np.ndarray) -> tuple[int, bytes]:
    return array.nbytes, bytes(raw_bytes(array)[:_BYTES_TO_TELL_APART])
