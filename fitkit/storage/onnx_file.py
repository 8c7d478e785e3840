"""The file of an ONNX export: how it is known to be fitkit's, and the document in its metadata."""

from pathlib import Path

from fitkit.base import jsontext
from fitkit.base.extras import import_optional
from fitkit.base.files import write_ours
from fitkit.base.jsontext import JsonValue
from fitkit.errors import CheckpointError
from fitkit.storage.export_file import is_an_export

PRODUCER = "fitkit"
DOCUMENT_KEY = "fitkit"

_VERSION = 1
# A serialised model begins with two bytes for its IR version. The producer's field number, length and name follow.
_PRODUCER_FIELD = bytes([0x12, len(PRODUCER)]) + PRODUCER.encode()


def document(fields: dict[str, JsonValue]) -> str:
    """Return the versioned JSON that the metadata has under `DOCUMENT_KEY`."""
    return jsontext.dump("onnx", _VERSION, fields)


def write_onnx_file(path: Path, model: bytes) -> None:
    """Write a serialised model atomically. It replaces an export of fitkit's in either format, and nothing else."""

    def is_ours(existing: Path) -> bool:
        return is_an_onnx_export(existing) or is_an_export(existing)

    write_ours(path, "an export of fitkit's", is_ours, lambda draft: draft.write_bytes(model))


def is_an_onnx_export(path: Path) -> bool:
    """Return whether a path is that of an ONNX file which fitkit has written."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2 + len(_PRODUCER_FIELD))[2:] == _PRODUCER_FIELD


def stored_preparation(path: Path) -> JsonValue:
    """Return the preparation in the metadata of an ONNX export, or None if its model had none."""
    onnx = import_optional("onnx", "onnx")
    try:
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(path.read_bytes()).metadata_props}
        return jsontext.load("onnx", _VERSION, metadata[DOCUMENT_KEY])["prepare"]
    except Exception as error:  # protobuf's own errors derive from nothing narrower.
        raise CheckpointError(f"The metadata of {path} cannot be read: {error}", path) from error
