"""Saved predictions: one NumPy .npz file, whose zip format has a checksum for each array."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fitkit import jsontext
from fitkit.analysis.answers import ARRAYS, Answers
from fitkit.errors import CheckpointError
from fitkit.storage.encoding import decode, encode
from fitkit.storage.files import write_ours

_VERSION = 1
_HEADER = "fitkit_predictions"


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _fields(answers: Answers) -> dict[str, Any]:
    return {**vars(answers), "parts": {key: _fields(part) for key, part in (answers.parts or {}).items()} or None}


def _answers(fields: dict[str, Any]) -> Answers:
    parts = fields.pop("parts")
    return Answers(**fields, parts=parts and {key: _answers(part) for key, part in parts.items()})


def save(answers: Answers, path: Path) -> None:
    fields = _fields(answers)
    leaves: list[np.ndarray] = []
    arrays = {name: fields.pop(name) for name in ARRAYS if isinstance(fields[name], np.ndarray)}
    header = {"arrays": list(arrays), "fields": encode(fields, leaves)}
    arrays |= {f"leaf_{number}": leaf for number, leaf in enumerate(leaves)}
    # NumPy's format has no name for bfloat16, all of whose values float32 holds.
    arrays = {name: array.astype(np.float32) if array.dtype.kind == "V" else array for name, array in arrays.items()}
    text = np.array(jsontext.dump("predictions", _VERSION, {**header, "leaves": len(leaves)}))

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_HEADER: text, **arrays})

    write_ours(path, "a file of predictions that fitkit saved", _is_ours, write)


def load(path: Path) -> Answers:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path that Predictions.save was given.")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} does not match its checksum")
        with np.load(path, allow_pickle=False) as arrays:
            header = jsontext.load("predictions", _VERSION, str(arrays[_HEADER]))
            fields = decode(header["fields"], [arrays[f"leaf_{number}"] for number in range(header["leaves"])])
            return _answers(fields | {name: arrays[name] for name in header["arrays"]})
    except Exception as error:
        raise CheckpointError(f"{path} cannot be opened as saved predictions: {error}", path) from error
