"""A saved model: one safetensors file, with our version, names and checksum in its metadata."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.base import jsontext
from fitkit.base.files import write_ours
from fitkit.base.run_files import CHECKPOINTS, SETTINGS, checkpoints_in
from fitkit.errors import CheckpointError, warn
from fitkit.parallel.codec import dtype_from, dtype_name, names_from, stored_names
from fitkit.storage import tensor_file
from fitkit.storage.checkpoint_store import CheckpointStore, best_first
from fitkit.storage.named_arrays import Layout, stream_names
from fitkit.storage.run_directory import versions

_VERSION = 1
_FILE_IN_A_FOLDER = "model.safetensors"


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A model's arrays by dotted path. The first release recorded no `layout`."""

    weights: dict[str, Any]
    classes: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout | None = None


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _is_saved_model(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            metadata, _ = tensor_file.read_header(file)
    except ValueError:
        return False
    return "fitkit" in metadata


@functools.cache
def _safetensors_can_write(dtype: np.dtype) -> bool:
    from safetensors.numpy import save

    if not dtype.isnative or dtype.name not in tensor_file.DTYPES.values():
        return False
    try:
        save({"trial": np.zeros(1, dtype)})
    except Exception:  # Each release of the library knows more dtypes, and has its own error for the others.
        return False
    return True


def _packed(weights: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, dict[str, Any]]]:
    """Return tensors that safetensors can hold, and the true name, dtype and shape of each that stands for another."""
    tensors, originals = {}, {}
    for name, array in weights.items():
        if array.dtype.hasobject or array.dtype.names is not None:
            raise TypeError(f"{name} holds objects or records, which a saved model cannot. Keep numbers in it.")
        key = name
        if name == tensor_file.METADATA or not name.isprintable():
            key = ascii(name)
            while key in weights or key in tensors:
                key += "_"
        is_native = _safetensors_can_write(array.dtype)
        tensors[key] = np.asarray(array, order="C") if is_native else np.frombuffer(array.tobytes(), np.uint8)
        if key != name or not is_native:
            originals[key] = {"name": name, "dtype": dtype_name(array.dtype), "shape": array.shape}
    return tensors, originals


def _unpacked(tensors: Mapping[str, np.ndarray], originals: Mapping[str, Mapping[str, Any]]) -> dict[str, np.ndarray]:
    weights = {key: tensor for key, tensor in tensors.items() if key not in originals}
    for key, original in originals.items():
        flat = tensors[key].reshape(-1).view(dtype_from(original["dtype"]))
        weights[original["name"]] = flat.reshape(original["shape"])
    return weights


def save_model(path: Path, model: StoredModel, config: str) -> None:
    """Write a model whose weights are NumPy arrays."""
    from safetensors.numpy import save

    arrays, originals = _packed(model.weights)
    names = {"classes": stored_names(model.classes, "y"), "columns": stored_names(model.columns, "x")}
    fields = {**names, "config": json.loads(config), "versions": versions()}
    fields |= {"layout": model.layout, "originals": originals}
    text = jsontext.dump("model", _VERSION, fields)
    metadata = {"fitkit": text, "fitkit_checksum": _checksum(text, arrays)}
    path = path / _FILE_IN_A_FOLDER if path.is_dir() else path
    write_ours(
        path, "a model that fitkit saved", _is_saved_model, lambda draft: draft.write_bytes(save(arrays, metadata))
    )


def load_model(path: Path, which: str | None) -> StoredModel:
    file = path / _FILE_IN_A_FOLDER if path.is_dir() else path
    is_run = (path / SETTINGS).is_file() or bool(checkpoints_in(path / CHECKPOINTS))
    if is_run and (which or not file.is_file()):
        return _from_run(path, which or "last")
    if not file.is_file():
        raise FileNotFoundError(f"There is no saved model, safetensors file or run directory at {path}.")
    if which == "best":
        raise ValueError(f"which={which!r} chooses among a run's checkpoints, but {file} is one model. Leave it out.")
    return _from_file(file)


def _from_file(path: Path) -> StoredModel:
    try:
        with path.open("rb") as file:
            metadata, arrays = tensor_file.read(file)
    except ValueError as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a saved model ({error}). Use another copy.", path
        ) from error
    if not {"fitkit", "fitkit_checksum"} & metadata.keys():
        return StoredModel(arrays, layout={"gathered": sorted(stream_names(arrays))})
    try:
        fields = jsontext.load("model", _VERSION, metadata.get("fitkit", ""))
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be opened: {error}", path) from error
    if metadata.get("fitkit_checksum") != _checksum(metadata["fitkit"], arrays):
        raise CheckpointError(f"{path} is damaged: it does not match its checksum. Use another copy.", path)
    return _stored_model(_unpacked(arrays, fields.get("originals", {})), fields)


def _stored_model(weights: dict[str, Any], fields: Mapping[str, Any]) -> StoredModel:
    classes, columns = names_from(fields["classes"], "y"), names_from(fields["columns"], "x")
    return StoredModel(weights, classes, columns, fields.get("layout"))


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
    return _stored_model(state["weights"], state)
