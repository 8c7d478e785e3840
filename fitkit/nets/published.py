"""Finding a published model's config and weights, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from fitkit.base.arguments import as_path
from fitkit.base.extras import import_optional
from fitkit.base.jsontext import JsonValue
from fitkit.base.text import short_list
from fitkit.errors import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHT_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth")
_CONFIG_FILES = ["config.json", "preprocessor_config.json"]
_SINGLE_FILE = "model.safetensors"
_SHARDS = "model-*-of-*.safetensors"
_WEIGHT_FILES = [_SINGLE_FILE, _SHARDS, "model.safetensors.index.json"]


class PublishedModel:
    """A model in the layout that transformers and timm write: `config.json` beside safetensors files.

    Only the config is downloaded at first, so that a model can be refused before its weights are fetched.

    Args:
        source: A folder, or a hub name such as "timm/resnet18.a1_in1k".

    Attributes:
        name: The source, as messages show it.
        folder: The local folder that holds the files.
        config: The contents of `config.json`.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._is_on_hub = _is_hub_name(source)
        self.folder = _download(str(source), _CONFIG_FILES) if self._is_on_hub else _existing_folder(source)
        self.name = os.fsdecode(source)
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(
                f"{self.name!r} has no config.json, which says what network its weights belong to. Give the folder "
                "that holds config.json and model.safetensors, or build the network yourself and use `model.load`.",
                self.folder,
            )
        self.config = self.read_json("config.json")

    def read_json(self, file_name: str) -> dict[str, JsonValue]:
        """Return the settings in one of the model's config files, or none if it has no such file."""
        path = self.folder / file_name
        if not path.is_file():
            return {}
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path} is not valid JSON ({error}). Copy or download it again.", path) from error
        if not isinstance(settings, dict):
            raise CheckpointError(f"{path} must hold a JSON object, with a name for each setting.", path)
        return settings

    def require(self, option: str, found: JsonValue, implemented: Sequence[JsonValue], *, net: str) -> None:
        """Raise a `ValueError` that names the option, unless the value that was `found` is implemented by `net`."""
        if found not in implemented:
            raise ValueError(
                f"{self.name!r} has {option}={found!r}, which fk.nets.{net} does not implement. It implements "
                f"{short_list(implemented, most=20)}. Choose another model, or write this network yourself and give "
                'it these weights with `model.load(folder, layout="torch")`.'
            )

    def weights(self) -> Path:
        """Return the safetensors file, or the folder if the weights are in shards. They are downloaded if need be."""
        folder = _download(self.name, _WEIGHT_FILES) if self._is_on_hub else self.folder
        if (folder / _SINGLE_FILE).is_file():
            return folder / _SINGLE_FILE
        if any(folder.glob(_SHARDS)):
            return folder
        raise CheckpointError(
            f"{self.name!r} has no {_SINGLE_FILE}, and no shards of one. fitkit reads safetensors only, because a "
            ".bin or .pth file is a pickle, which can run any code. If you trust the model, load it with its own "
            "library, save it to a folder as safetensors, and give that folder.",
            folder,
        )


def _is_hub_name(source: object) -> bool:
    """Return whether `source` is meant for the hub. A mistyped path must not fetch a stranger's model."""
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or source.endswith(_WEIGHT_SUFFIXES):
        return False
    first_part = source.partition("/")[0]
    return not os.path.exists(first_part)


def _existing_folder(source: str | os.PathLike[str]) -> Path:
    folder = as_path("The model's hub name or folder", source)
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{folder} is a file. Give the folder that holds config.json and {_SINGLE_FILE}.")

    message = f"There is no folder {folder}."
    if similar := get_close_matches(folder.name, [path.name for path in folder.parent.glob("*/")], n=1):
        message += f" The nearest name beside it is {similar[0]!r}."
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not source.endswith(_WEIGHT_SUFFIXES):
        message += (
            f" It was taken for a path because {source.partition('/')[0]!r} exists here. If it is a hub name, give "
            f"`huggingface_hub.snapshot_download({source!r})` in its place."
        )
    raise FileNotFoundError(message)


def _download(name: str, patterns: list[str]) -> Path:
    """Fetch the matching files of a model into the hub's cache, and return their folder."""
    no_folder = f"There is no folder {Path(name).resolve()}, so {name!r} was taken for a hub name."
    try:
        hub = import_optional("huggingface_hub", extra="hub")
    except ImportError as error:
        raise ImportError(f"{no_folder} {error}") from error
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        raise FileNotFoundError(
            f'{no_folder} The hub did not deliver it either. Check the spelling: a hub name is "owner/model". '
            f"The hub's client said: {error}"
        ) from error
