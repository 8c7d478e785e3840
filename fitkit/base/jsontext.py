"""Strict, versioned JSON: no bare NaN or Infinity, which other readers reject."""

import json
import math
from typing import Any


def spell_non_finite(value: Any) -> Any:
    """Replace NaN and the infinities by strings that `float()` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return value


def dump(kind: str, version: int, fields: dict[str, Any], indent: int | None = None) -> str:
    document = {"format": f"fitkit.{kind}", "version": version, **fields}
    return json.dumps(spell_non_finite(document), allow_nan=False, indent=indent)


def load(kind: str, version: int, text: str) -> dict[str, Any]:
    """Return the fields of a document that `dump` wrote with this version or an older one."""
    document = json.loads(text)
    found = document.pop("format", None) if isinstance(document, dict) else None
    if found != f"fitkit.{kind}" or not isinstance(document.get("version"), int):
        raise ValueError(f'Expected JSON with "format": "fitkit.{kind}" and a version, but found {found!r}.')
    if (stored := document.pop("version")) > version:
        raise ValueError(
            f"This {kind} has format version {stored}, but this release of fitkit reads up to version "
            f"{version}. Upgrade fitkit to open it."
        )
    return dict(document)
