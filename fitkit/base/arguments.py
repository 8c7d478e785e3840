"""Checks of the numbers, flags, names and paths that users pass."""

import math
import operator
import os
import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

# `pathlib` turns "gs://bucket" into "gs:/bucket", so well-known schemes count with one slash too.
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|(gs|gcs|s3a?|az|abfss?|hdfs|hf|https?):/", re.IGNORECASE)


def whole_number(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    expected = f"a whole number of at least {least}" + ("" if most is None else f" and at most {most}")
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least or (most is not None and number > most):
        raise ValueError(f"{name} is {value!r}, but it must be {expected}.")
    return number


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def seed_number(value: Any) -> int:
    return whole_number("seed", value, least=0, most=2**32 - 1)


def _real(value: Any) -> float:
    is_number = isinstance(value, int | float) or (getattr(value, "shape", None) == () and value.dtype.kind in "iuf")
    return float(value) if is_number and not isinstance(value, bool) else math.nan


def number_within(name: str, value: Any, least: float, most: float = math.inf) -> float:
    number = _real(value)
    if not (math.isfinite(number) and least <= number <= most):
        expected = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} is {value!r}, but it must be a finite number {expected}.")
    return number


def positive_number(name: str, value: Any) -> float:
    number, float32 = _real(value), np.finfo(np.float32)
    if not float(float32.tiny) <= number <= float(float32.max):
        raise ValueError(f"{name} is {value!r}, but it must be a finite number above 0 that fits float32.")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}, but it must be True or False.")
    return bool(value)


def nearest_first(name: Any, valid: Iterable[str]) -> str:
    """List the valid names, the likeliest meaning of `name` first."""
    typed = str(name).lower()
    ranked = sorted(valid, key=lambda option: -SequenceMatcher(None, typed, option.lower()).ratio())
    return ", ".join(map(repr, ranked))


def known_name(kind: str, name: Any, valid: Iterable[str]) -> str:
    options = list(valid)
    if not isinstance(name, str) or name not in options:
        raise ValueError(f"Unknown {kind} {name!r}. Valid names, nearest first: {nearest_first(name, options)}.")
    return name


def as_path(name: str, value: Any) -> Path:
    """Return an absolute local path. An address such as "gs://bucket" is refused, not made into a folder "gs:"."""
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)):
        raise ValueError(f"{name} is {value!r}, but it must be a path.")
    if _ADDRESS.match(text):
        raise ValueError(
            f"{name} is {text!r}, an address, but fitkit reads and writes local paths only. Use a local or mounted "
            f"folder, and copy it from there. For a local folder of this very name, write {'./' + text!r}."
        )
    return Path(os.path.expanduser(text)).resolve()
