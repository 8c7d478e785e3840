"""The file of an export: the bytes of `jax.export`, and after them a trailer, which JAX's reader ignores.

The trailer is JSON, the length of that, a checksum of all that comes before it, and a fixed ending. Version 1 has no
checksum, and has a trailer only for a model with a preparation.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from fitkit.base import jsontext
from fitkit.base.files import write_ours
from fitkit.base.jsontext import JsonValue
from fitkit.errors import CheckpointError

_VERSION = 2
# The function's name has the versions too, so that a file which has lost its trailer is not taken for version 1.
_MARK = "fitkit_export_v"
_FUNCTION_NAME = re.compile(_MARK.encode() + rb"(\d{1,6})_jax_(\d{1,6})_(\d{1,6})_(\d{1,6})")
_END = b"fitkit.export.sha256"
_END_IN_VERSION_1 = b"fitkit.export"
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 32
# JAX's bytes are a FlatBuffer, which begins with the small offset of its root table.
_MOST_ROOT_OFFSET = 4096


@dataclass(frozen=True, eq=False)
class StoredExport:
    """What the file of an export holds.

    Attributes:
        function: The bytes that `jax.export.deserialize` reads.
        facts: The fields of the trailer. Version 1 has at most `prepare`.
        jax_version: The version of JAX that wrote it.
    """

    function: bytes
    facts: dict[str, JsonValue]
    jax_version: tuple[int, ...]


def function_name(jax_version: str) -> str:
    """Return the name that an exported function must have."""
    return f"{_MARK}{_VERSION}_jax_{jax_version.replace('.', '_')}"


def write_export(path: Path, function: bytes, facts: dict[str, JsonValue]) -> None:
    """Write a serialised function and its facts atomically."""
    text = jsontext.dump("export", _VERSION, facts).encode()
    content = function + text + len(text).to_bytes(_LENGTH_BYTES, "little")

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            file.writelines([content, hashlib.sha256(content).digest(), _END])

    write_ours(path, "an export of fitkit's", is_an_export, write)


def is_an_export(path: Path) -> bool:
    """Return whether a path is that of a file which fitkit has exported in JAX's format. It may be damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # An archive that holds an export has the mark too, but it begins otherwise.
        begins_as_one = 0 < int.from_bytes(file.read(4), "little") < _MOST_ROOT_OFFSET
        file.seek(max(0, path.stat().st_size - len(_END)))
        ends_as_one = file.read() == _END
    return ends_as_one or (begins_as_one and _MARK.encode() in path.read_bytes())


def read_export(path: Path) -> StoredExport:
    """Read a file for which `is_an_export` holds. Refuse one that is damaged, or that has a newer format."""
    content = path.read_bytes()
    name = _FUNCTION_NAME.search(content)
    if name is None:
        raise damaged(path, "its function has no name")
    version, *jax_version = map(int, name.groups())
    if content.endswith(_END):
        end = len(content) - len(_END) - _CHECKSUM_BYTES
        if hashlib.sha256(memoryview(content)[:end]).digest() != content[end : -len(_END)]:
            raise damaged(path, "it does not match its checksum")
    elif version > _VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, but this release of fitkit reads up to version {_VERSION}. Upgrade "
            "fitkit to open it.",
            path,
        )
    elif version > 1:
        raise damaged(path, "its end is missing or changed")
    elif content.endswith(_END_IN_VERSION_1):
        end = len(content) - len(_END_IN_VERSION_1)
    else:
        return StoredExport(content, {}, tuple(jax_version))
    text_end = end - _LENGTH_BYTES
    text_start = max(0, text_end - int.from_bytes(content[text_end:end], "little"))
    try:
        facts = jsontext.load("export", _VERSION, content[text_start:text_end].decode())
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be opened: {error}", path) from error
    return StoredExport(content[:text_start], facts, tuple(jax_version))


def damaged(path: Path, cause: str) -> CheckpointError:
    """Return the error for an export that cannot be trusted."""
    return CheckpointError(f"{path} is damaged: {cause}. Use another copy, or export the model again.", path)
