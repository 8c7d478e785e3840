"""Saved predictions: one NumPy .npz file, whose zip format has a checksum for each array."""

import zipfile
from pathlib import Path

import numpy as np

from fitkit import jsontext
from fitkit.analysis.answers import ARRAYS, Answers
from fitkit.errors import CheckpointError
from fitkit.storage.files import write_ours

_VERSION = 1
_HEADER = "fitkit_predictions"


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def save(answers: Answers, path: Path) -> None:
    arrays = {name: array for name in ARRAYS if (array := getattr(answers, name)) is not None}
    # NumPy's format has no name for bfloat16, all of whose values float32 holds.
    arrays = {name: array.astype(np.float32) if array.dtype.kind == "V" else array for name, array in arrays.items()}
    fields = {name: value for name, value in vars(answers).items() if name not in ARRAYS}
    header = np.array(jsontext.dump("predictions", _VERSION, {**fields, "arrays": list(arrays)}))

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_HEADER: header, **arrays})

    write_ours(path, "a file of predictions that fitkit saved", _is_ours, write)


def load(path: Path) -> Answers:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path that Predictions.save was given.")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} does not match its checksum")
        with np.load(path, allow_pickle=False) as arrays:
            fields = jsontext.load("predictions", _VERSION, str(arrays[_HEADER]))
            fields |= {name: arrays[name] for name in fields.pop("arrays")}
    except Exception as error:
        raise CheckpointError(f"{path} cannot be opened as saved predictions: {error}", path) from error
    fields |= {name: fields[name] and tuple(fields[name]) for name in ("classes", "columns")}
    return Answers(**fields)
