"""Writing files so that a kill or a power cut leaves the old content or the new."""

import errno
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path

from fitkit.errors import CheckpointError, warn

# The name of a file or folder that is being written, and is renamed once it is whole.
DRAFT = re.compile(r"\.fitkit-[0-9a-f]{32}\.draft")
_FSYNC_IS_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # As on some network and FUSE file systems.


def draft_beside(path: Path) -> Path:
    """Return a new name for a draft of `path`. It is in the same folder, so that renaming it is atomic."""
    return path.with_name(f".fitkit-{uuid.uuid4().hex}.draft")


def flush_to_disk(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk, if the file system can do that."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_IS_UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a draft, and then rename the draft to `path` atomically."""
    draft = draft_beside(path)
    try:
        write(draft)
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_ours(path: Path, kind: str, is_ours: Callable[[Path], bool], write: Callable[[Path], object]) -> None:
    """Write a file atomically, but never over something that fitkit did not write.

    Args:
        path: The file to write. Missing folders are made.
        kind: What the file is, for the error message, such as "a model that fitkit saved".
        is_ours: A function that returns whether an existing file is of this kind.
        write: A function that writes the content to the path that it is given.
    """
    if path.exists() and not _may_replace(path, is_ours):
        raise FileExistsError(f"{path} exists, and is not {kind}. Remove it yourself, or choose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, write)
    except Exception as error:
        raise CheckpointError(f"{path} could not be written: {error}. What was there is intact.", path) from error
    try:
        flush_to_disk(path.parent)
    except OSError as error:
        warn(f"{path} was written, but a power cut may yet undo that: its folder could not be flushed ({error}).")


def _may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    if not path.is_file():
        return False
    return path.stat().st_size == 0 or is_ours(path)
