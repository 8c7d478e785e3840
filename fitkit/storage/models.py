"""A saved model: one safetensors file, with our version, names and checksum in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fitkit import jsontext
from fitkit.errors import CheckpointError, warn
from fitkit.run_files import CHECKPOINTS, SETTINGS
from fitkit.storage.checkpoints import CheckpointStore, best_first
from fitkit.storage.directory import versions
from fitkit.storage.encoding import names_from, stored_names
from fitkit.storage.files import write_ours

_VERSION = 1
_FILE_IN_A_FOLDER = "model.safetensors"


@dataclass(frozen=True, eq=False)
class StoredModel:
    weights: dict[str, Any]
    classes: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _is_saved_model(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            return "fitkit" in (file.metadata() or {})
    except SafetensorError:
        return False


def save_model(path: Path, model: StoredModel, config: str) -> None:
    """Its weights are NumPy arrays."""
    from safetensors.numpy import save

    arrays = model.weights
    names = {"classes": stored_names(model.classes, "y"), "columns": stored_names(model.columns, "x")}
    fields = {**names, "config": json.loads(config), "versions": versions()}
    text = jsontext.dump("model", _VERSION, fields)
    metadata = {"fitkit": text, "fitkit_checksum": _checksum(text, arrays)}
    path = path / _FILE_IN_A_FOLDER if path.is_dir() else path
    write_ours(
        path, "a model that fitkit saved", _is_saved_model, lambda draft: draft.write_bytes(save(arrays, metadata))
    )


def load_model(path: Path, which: str | None) -> StoredModel:
    file = path / _FILE_IN_A_FOLDER if path.is_dir() else path
    if (path / SETTINGS).is_file() and (which or not file.is_file()):
        return _from_run(path, which or "last")
    if not file.is_file():
        raise FileNotFoundError(f"There is no saved model, safetensors file or run directory at {path}.")
    if which == "best":
        raise ValueError(f"which={which!r} chooses among a run's checkpoints, but {file} is one model. Leave it out.")
    return _from_file(file)


def _from_file(path: Path) -> StoredModel:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a saved model ({error}). Use another copy.", path
        ) from error
    if not {"fitkit", "fitkit_checksum"} & metadata.keys():
        return StoredModel(arrays)
    try:
        fields = jsontext.load("model", _VERSION, metadata.get("fitkit", ""))
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be opened: {error}", path) from error
    if metadata.get("fitkit_checksum") != _checksum(metadata["fitkit"], arrays):
        raise CheckpointError(f"{path} is damaged: it does not match its checksum. Use another copy.", path)
    return StoredModel(arrays, names_from(fields["classes"], "y"), names_from(fields["columns"], "x"))


def _from_run(path: Path, which: str) -> StoredModel:
    store = CheckpointStore(path / CHECKPOINTS)
    candidates = best_first(store.abouts()) if which == "best" else store.paths()[::-1]
    if which == "best" and (unread := [found.name for found in store.paths() if found not in store.abouts()]):
        warn(f"In {store.path}, {', '.join(unread)} is damaged and may have been the best. Choosing among the others.")
    if not candidates:
        raise CheckpointError(
            f"The run in {path} has no {which} checkpoint. A best one needs a finished epoch and keep_best above 0.",
            path,
        )
    state = store.load_first(candidates).state
    return StoredModel(state["weights"], names_from(state["classes"], "y"), names_from(state["columns"], "x"))
