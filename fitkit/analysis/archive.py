"""Saved predictions: one NumPy .npz file, whose zip format has a checksum for each array."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.analysis.prediction_data import ARRAYS, PredictionData
from fitkit.base import jsontext
from fitkit.base.files import write_ours
from fitkit.errors import CheckpointError
from fitkit.parallel.codec import decode, dtype_from, encode

_VERSION = 1
_HEADER = "fitkit_predictions"
_FLOAT8_HEADER = b"{'descr': '<f1'"


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _fields(answers: PredictionData) -> dict[str, Any]:
    stored = {"masses" if name == "loss_denominators" else name: value for name, value in vars(answers).items()}
    return {**stored, "parts": {key: _fields(part) for key, part in (answers.parts or {}).items()} or None}


def _answers(fields: dict[str, Any]) -> PredictionData:
    parts = fields.pop("parts")
    fields["loss_denominators"] = fields.pop("masses", None)
    return PredictionData(**fields, parts=parts and {key: _answers(part) for key, part in parts.items()})


def _in_a_numpy_dtype(array: np.ndarray) -> np.ndarray:
    """NumPy's format has no name for bfloat16, float8 or int4, all of whose values float32 holds."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype(np.complex64 if "complex" in array.dtype.name else np.float32)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        # The first release wrote float8_e5m2 under a code that NumPy cannot read back.
        is_float8 = file.read(10 + len(_FLOAT8_HEADER)).endswith(_FLOAT8_HEADER)
        file.seek(0)
        if not is_float8:
            return np.lib.format.read_array(file, allow_pickle=False)
        as_bytes = np.load(io.BytesIO(file.read().replace(b"<f1", b"|u1", 1)), allow_pickle=False)
    return _in_a_numpy_dtype(as_bytes.view(dtype_from("float8_e5m2")))


def save(answers: PredictionData, path: Path) -> None:
    fields = _fields(answers)
    leaves: list[np.ndarray] = []
    arrays = {name: fields.pop(name) for name in (*ARRAYS[:-1], "masses") if isinstance(fields[name], np.ndarray)}
    header = {"arrays": list(arrays), "fields": encode(fields, leaves)}
    arrays |= {f"leaf_{number}": leaf for number, leaf in enumerate(leaves)}
    arrays = {name: _in_a_numpy_dtype(array) for name, array in arrays.items()}
    text = np.array(jsontext.dump("predictions", _VERSION, {**header, "leaves": len(leaves)}))

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_HEADER: text, **arrays})

    write_ours(path, "a file of predictions that fitkit saved", _is_ours, write)


def load(path: Path) -> PredictionData:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path that Predictions.save was given.")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} does not match its checksum")
            header = jsontext.load("predictions", _VERSION, str(_read_array(archive, _HEADER)))
            leaves = [_read_array(archive, f"leaf_{number}") for number in range(header["leaves"])]
            arrays = {name: _read_array(archive, name) for name in header["arrays"]}
        return _answers(decode(header["fields"], leaves) | arrays)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be opened as saved predictions: {error}", path) from error
