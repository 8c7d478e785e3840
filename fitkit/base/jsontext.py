"""Strict, versioned JSON documents. They have no bare NaN or Infinity, which other readers reject."""

import json
import math
from typing import Any, TypeAlias

# Numbers, strings, booleans and None, in nested lists, tuples and dicts.
JsonValue: TypeAlias = Any


def spell_non_finite(value: JsonValue) -> JsonValue:
    """Return `value` with each NaN and infinity, at any depth, replaced by a string that `float()` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return value


def dump(kind: str, version: int, fields: dict[str, JsonValue], indent: int | None = None) -> str:
    """Return a document that holds `fields`, tagged with the format `fitkit.<kind>` and its version."""
    document = {"format": f"fitkit.{kind}", "version": version, **fields}
    return json.dumps(spell_non_finite(document), allow_nan=False, indent=indent)


def load(kind: str, version: int, text: str) -> dict[str, JsonValue]:
    """Return the fields of a document of this kind that `dump` wrote with this version or an older one."""
    document = json.loads(text)
    stored_format = document.pop("format", None) if isinstance(document, dict) else None
    if stored_format != f"fitkit.{kind}" or not isinstance(document.get("version"), int):
        raise ValueError(f'Expected JSON with "format": "fitkit.{kind}" and a version, but found {stored_format!r}.')
    stored_version = document.pop("version")
    if stored_version > version:
        raise ValueError(
            f"This {kind} has format version {stored_version}, but this release of fitkit reads up to version "
            f"{version}. Upgrade fitkit to open it."
        )
    return dict(document)
