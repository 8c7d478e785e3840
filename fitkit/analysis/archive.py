"""The file format of saved predictions: one NumPy .npz file, whose zip container has a checksum for each array.

Each per-row field that is a plain array is stored under its own key. All other fields are encoded in a JSON header,
and the arrays inside them, such as those of a model with several outputs, are stored as `leaf_0`, `leaf_1` and so on.
The index has an optional entry of its own in the header, which earlier releases pass over. Rows of different
lengths are a dict of their values and their lengths, under the keys in `_RAGGED_KEYS`.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.analysis.index_format import index_from, stored_index
from fitkit.analysis.prediction_data import ROW_FIELDS, PredictionData
from fitkit.base import jsontext
from fitkit.base.files import write_ours
from fitkit.base.trees import PyTree, in_builtin_containers, map_leaves
from fitkit.data.frames import RowLabels
from fitkit.data.memmap import Selection
from fitkit.data.ragged.array import Ragged
from fitkit.errors import CheckpointError
from fitkit.parallel.codec import decode, dtype_from, encode

_VERSION = 1
_HEADER_KEY = "fitkit_predictions"
_RAGGED_KEYS = ("fitkit_ragged_values", "fitkit_ragged_lengths")

# The stored key of each saved field of `PredictionData`. The keys are the file format, and must not change.
_KEY_OF_FIELD = {
    "outputs": "outputs",
    "preds": "preds",
    "decoded": "decoded",
    "indices": "indices",
    "task": "task",
    "targets": "targets",
    "losses": "losses",
    "x": "x",
    "weights": "weights",
    "classes": "classes",
    "columns": "columns",
    "from_logits": "from_logits",
    "task_is_guessed": "is_guess",
    "loss_denominators": "masses",
    "ignore_index": "ignore_index",
    "loss_weight": "loss_weight",
    "decoded_is_given": "has_own_decoded",
    "parts": "parts",
    "quantiles": "quantiles",
    "target_channels": "target_channels",
}
# These are stored only if they are set, so that earlier releases can open all other predictions.
_OPTIONAL_KEYS = ("quantiles", "target_channels")
_FIELD_OF_KEY = {key: field for field, key in _KEY_OF_FIELD.items()}

# The first release wrote float8_e5m2 under a dtype code that NumPy cannot read back.
_FLOAT8_HEADER = b"{'descr': '<f1'"
_NPY_PREAMBLE_BYTES = 10


def save(data: PredictionData, path: Path) -> None:
    """Write the data to `path` atomically. An existing file is replaced only if it holds saved predictions."""
    stored = _to_stored(data)
    row_keys = [_KEY_OF_FIELD[field] for field in ROW_FIELDS]
    arrays = {key: stored.pop(key) for key in row_keys if isinstance(stored[key], np.ndarray)}
    leaves: list[np.ndarray] = []
    header = {"arrays": list(arrays), "fields": encode(in_builtin_containers(stored), leaves)}
    if data.index is not None:
        header["index"] = encode(stored_index(data.index), leaves)
    header["leaves"] = len(leaves)
    arrays |= {f"leaf_{number}": leaf for number, leaf in enumerate(leaves)}

    entries = {_HEADER_KEY: np.array(jsontext.dump("predictions", _VERSION, header))}
    entries |= {key: _in_a_numpy_dtype(array) for key, array in arrays.items()}

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **entries)

    write_ours(path, "a file of predictions that fitkit saved", _holds_predictions, write)


def load(path: Path) -> PredictionData:
    """Read what `save` wrote. A file that is damaged, foreign or too new raises a CheckpointError."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path that Predictions.save was given.")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} does not match its checksum")
            header = jsontext.load("predictions", _VERSION, str(_read_array(archive, _HEADER_KEY)))
            leaves = [_read_array(archive, f"leaf_{number}") for number in range(header["leaves"])]
            arrays = {key: _read_array(archive, key) for key in header["arrays"]}
        index = index_from(decode(header["index"], leaves)) if "index" in header else None
        return _from_stored(decode(header["fields"], leaves) | arrays, index)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be opened as saved predictions: {error}", path) from error


def _to_stored(data: PredictionData) -> dict[str, Any]:
    stored = {key: getattr(data, field) for field, key in _KEY_OF_FIELD.items()}
    stored = {key: value for key, value in stored.items() if value is not None or key not in _OPTIONAL_KEYS}
    for field in ROW_FIELDS:
        stored[_KEY_OF_FIELD[field]] = map_leaves(_as_plain_arrays, getattr(data, field))
    stored["parts"] = {key: _to_stored(part) for key, part in data.parts.items()} if data.parts else None
    return stored


def _from_stored(stored: dict[str, Any], index: RowLabels | None) -> PredictionData:
    fields = {_FIELD_OF_KEY[key]: value for key, value in stored.items()}
    fields |= {field: _with_ragged_rows(fields[field]) for field in ROW_FIELDS if field in fields}
    if fields["parts"]:
        fields["parts"] = {key: _from_stored(part, index) for key, part in fields["parts"].items()}
    return PredictionData(**fields, index=index)


def _as_plain_arrays(array: np.ndarray | Ragged) -> PyTree:
    if isinstance(array, Selection):
        return np.asarray(array)
    return dict(zip(_RAGGED_KEYS, (array.values, array.lengths), strict=True)) if isinstance(array, Ragged) else array


def _with_ragged_rows(stored: PyTree) -> PyTree:
    """Return a tree with ragged rows in place of the dicts that `_as_plain_arrays` made of them."""
    if isinstance(stored, tuple | list):
        return type(stored)(map(_with_ragged_rows, stored))
    if not isinstance(stored, dict):
        return stored
    if tuple(stored) == _RAGGED_KEYS:
        return Ragged(*stored.values())
    return {key: _with_ragged_rows(value) for key, value in stored.items()}


def _holds_predictions(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER_KEY}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _in_a_numpy_dtype(array: np.ndarray) -> np.ndarray:
    """Widen bfloat16, float8 and int4, for which NumPy's format has no name. float32 holds all of their values."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype(np.complex64 if "complex" in array.dtype.name else np.float32)


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        is_float8 = file.read(_NPY_PREAMBLE_BYTES + len(_FLOAT8_HEADER)).endswith(_FLOAT8_HEADER)
        file.seek(0)
        if not is_float8:
            return np.lib.format.read_array(file, allow_pickle=False)
        relabelled_as_uint8 = file.read().replace(b"<f1", b"|u1", 1)
    raw_bytes = np.load(io.BytesIO(relabelled_as_uint8), allow_pickle=False)
    return _in_a_numpy_dtype(raw_bytes.view(dtype_from("float8_e5m2")))
