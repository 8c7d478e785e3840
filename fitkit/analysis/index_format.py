"""The form in which saved predictions hold the index of their rows: plain values and arrays, level by level."""

import datetime
import importlib.util
from contextlib import suppress
from typing import Any

import numpy as np

from fitkit.base.extras import import_optional
from fitkit.data.frames import PandasIndex, RowLabels

# A dict of the values that `parallel.codec` can encode.
Stored = dict[str, Any]


def stored_index(index: RowLabels) -> Stored:
    """Return an index as the file holds it."""
    if isinstance(index, np.ndarray):
        return {"positions": index}
    return {"levels": [_stored_level(index.get_level_values(number)) for number in range(index.nlevels)]}


def index_from(stored: Stored) -> RowLabels:
    """Return the index that `stored_index` was given. Without pandas, it is an array of the stored values."""
    if "positions" in stored:
        return stored["positions"]
    if importlib.util.find_spec("pandas") is None:
        arrays = [np.fromiter(level["values"], object) for level in stored["levels"]]
        return arrays[0] if len(arrays) == 1 else np.stack(arrays, 1)
    levels = [_level_from(level) for level in stored["levels"]]
    return levels[0] if len(levels) == 1 else import_optional("pandas", "pandas").MultiIndex.from_arrays(levels)


def _stored_level(level: PandasIndex) -> Stored:
    if level.dtype.name == "category":
        level = level.astype(object).infer_objects()
    stored = {"name": _plain(level.name), "dtype": str(level.dtype)}
    if getattr(level, "tz", None) is not None:
        return stored | {"values": level.tz_convert(None).to_numpy(), "zone": str(level.tz)}
    if isinstance(level.dtype, np.dtype) and level.dtype.kind in "biufmM":
        return stored | {"values": level.to_numpy()}
    if all(type(label) is datetime.date for label in level):
        return stored | {"values": level.to_numpy().astype("datetime64[D]"), "dtype": "date"}
    return stored | {"values": [_plain(label) for label in level.to_numpy(object, na_value=None)]}


def _level_from(stored: Stored) -> PandasIndex:
    pandas = import_optional("pandas", "pandas")
    values = stored["values"]
    if stored["dtype"] == "date":
        values = values.tolist()
    dtype = object if isinstance(values, list) else None
    level = pandas.Index(values, dtype=dtype, name=stored["name"], tupleize_cols=False)
    # A zone or a type that this version of pandas cannot name leaves the times in UTC, or the labels as they are.
    with suppress(TypeError, ValueError, LookupError):
        if "zone" in stored:
            level = level.tz_localize("UTC")
            level = level.tz_convert(stored["zone"])
        elif isinstance(values, list):
            level = level.astype(stored["dtype"])
    return level


def _plain(label: object) -> object:
    """Return a label as a value that the file can hold. A label of any other type becomes its text."""
    if isinstance(label, np.bool_ | np.integer | np.floating):
        return label.item()
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    return label if label is None or type(label) in (bool, int, float, bytes) else str(label)
