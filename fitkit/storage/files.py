"""Writing files so that a kill or a power cut leaves the old content or the new."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fitkit.errors import CheckpointError

DRAFT = re.compile(r"\.fitkit-[0-9a-f]{32}\.draft")


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{name} is {value!r}, but it must be a path.")
    return Path(value).expanduser().resolve()


def draft_beside(path: Path) -> Path:
    return path.with_name(f".fitkit-{uuid.uuid4().hex}.draft")


def flush_to_disk(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then takes the place of `path` in one move."""
    draft = draft_beside(path)
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
        flush_to_disk(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_ours(path: Path, kind: str, is_ours: Callable[[Path], bool], write: Callable[[Path], Any]) -> None:
    """Write in one move, and never over something that fitkit did not write."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise FileExistsError(f"{path} exists, and is not {kind}. Remove it yourself, or choose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            write(draft)
    except Exception as error:
        raise CheckpointError(f"{path} could not be written: {error}. What was there is intact.", path) from error
