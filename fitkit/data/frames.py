"""pandas and Polars frames: their values, and the names of their columns and rows."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fitkit.base.text import some
from fitkit.errors import DataError, warn

Columns = tuple[str, ...]


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def is_categorical(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and str(getattr(value, "dtype", "")).lower().startswith("categor")


def column_names(frame: Any) -> Columns | None:
    names = tuple(map(str, frame.columns)) if is_frame(frame) else ()
    return names or None


def is_missing(value: Any) -> bool:
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    )


def as_numbers(name: str, column: np.ndarray, place: str = "", columns: Columns = ()) -> np.ndarray:
    """One column of any type, with NaN for what is missing."""
    if column.dtype.kind in "biufc":
        return column
    values = [None if is_missing(value) else value for value in column.tolist()]
    sample = next((value for value in values if value is not None), None)
    if column.dtype.kind in "Mm" or hasattr(sample, "isoformat") or hasattr(sample, "total_seconds"):
        raise DataError(
            f"{name} has dates or times, such as {column[0]} at row 0{place}, but it must hold numbers. Turn them "
            "into numbers, such as days since a start, or drop them."
        )
    if all(value is None or isinstance(value, numbers.Number | np.bool_) for value in values):
        exact = np.array(values)
        return exact if exact.dtype.kind in "biuf" else np.array([np.nan if v is None else v for v in values], float)
    row, cause = why_not_numbers(values, columns)
    raise DataError(f"{name} has {str(values[row])[:80]!r} at row {row}{place}, but it must hold numbers. {cause}")


def values_of(name: str, frame: Any, *, allow_text: bool) -> np.ndarray:
    types, names = {str(dtype) for dtype in frame.dtypes}, tuple(map(str, frame.columns))
    if not (names and len(frame)) or (allow_text and len(names) == 1):
        return frame.to_numpy()
    if len(types) == 1 and (whole := frame.to_numpy()).dtype.kind in "biuf":
        return whole
    series = (frame.iloc[:, place] if hasattr(frame, "iloc") else frame[:, place] for place in range(len(names)))
    pairs = zip(series, names, strict=True)
    columns = [as_numbers(name, _flat(one), f", column {label!r}", names) for one, label in pairs]
    table = np.stack(columns, 1)
    for column, label in zip(columns, names, strict=True) if table.dtype.kind == "f" else ():
        _check_whole_numbers(name, column, label)
    return table


def _check_whole_numbers(name: str, column: np.ndarray, label: str) -> None:
    """Beside a column of floats they become float32 too."""
    if column.dtype.kind in "iu" and not jax.config.values["jax_enable_x64"]:
        row = int(abs(column.astype(float)).argmax())
        found = f"{name} has {column[row]} at row {row}, column {label!r}"
        fix = "Subtract an offset, or drop the column if it is an id."
        if abs(int(column[row])) >= 2**31:
            raise DataError(f"{found}, which does not fit 32 bits. {fix}")
        if abs(int(column[row])) > 2**24:
            warn(f"{found}, which float32 will round. {fix}")


def only_columns(value: Any, expected: Columns | None) -> Any:
    """A frame without the columns that the model does not take, which may hold anything."""
    if not (expected and is_frame(value)) or not set(expected) < set(map(str, value.columns)):
        return value
    return value[[name for name in value.columns if str(name) in expected]]


def _flat(series: Any) -> np.ndarray:
    values = np.asarray(series.to_numpy())
    return values if values.ndim == 1 else np.array([str(value) for value in values])


def in_order(what: str, array: np.ndarray, found: Columns | None, expected: Columns | None) -> np.ndarray:
    """Arrange named columns as the model was trained on them. Unnamed ones are taken as they come."""
    if found is None or expected is None or found == expected:
        return array
    if twice := [name for name in expected if found.count(name) > 1 or expected.count(name) > 1]:
        raise DataError(f"The {what} cannot be matched by name, since the column {twice[0]!r} occurs twice. Rename it.")
    if missing := [name for name in expected if name not in found]:
        raise DataError(
            f"The {what} lack the columns [{some(missing, 20)}], which the model was trained on. Add or rename them."
        )
    return array[:, [found.index(name) for name in expected]]


def check_same_rows(values: Mapping[str, Any]) -> None:
    indexes = [(name, value.index) for name, value in values.items() if hasattr(getattr(value, "index", 0), "equals")]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise DataError(
                f"{indexes[0][0]} and {name} have different indexes, so their rows may not belong together. Align "
                f"them with {name}.loc[{indexes[0][0]}.index], or pair them by position with {name}.to_numpy()."
            )


_SAMPLE = 10_000
_PATTERNS = {
    r".*[;\t|].*": 'The file seems to have another separator: read it with sep=";", or whichever it is.',
    r"[-+]?\d{1,3},\d{3}": 'This is a decimal comma, or parts thousands: read it with decimal="," or thousands=",".',
    r"[-+]?[\d. ]*\d,\d+([eE][-+]?\d+)?": 'This looks like a decimal comma: read the file with decimal=",".',
    r"[-+]?\d{1,3}([,'\s]\d{3})+([.,]\d+)?": "The thousands seem to be parted: read the file with thousands=.",
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*": "This looks like a date: turn it into days since a start, or drop it.",
    r"(?i)|-+|\?|#?n/?a|null|none|missing|#.*!": "This seems to mark a missing value: fill it in, or drop the row.",
    r"\W{1,4}\d[\d.,]*\W?|-?\d[\d.,]*\D{1,5}": "The number has a unit or a sign on it: strip that, and convert it.",
}


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def why_not_numbers(values: Sequence[Any], columns: Sequence[str] = ()) -> tuple[int, str]:
    """The row that best shows the problem, and its likely cause with the fix."""
    bad = [row for row, value in enumerate(values) if value is not None and not _is_number(value)][:_SAMPLE]
    if not bad:
        return 0, "These are numbers stored as text: convert them with .astype(float)."
    row, text = bad[0], str(values[bad[0]]).strip()
    is_rare = len(bad) <= 3 and len(values) > 2 * len(bad)
    unnamed = sum(name.startswith("Unnamed:") for name in columns)
    if unnamed > 1 or (is_rare and row == 0 and not re.search(r"\d", text)):
        return row, "A title row or a row of units may be in the way of the header: read the file with skiprows=."
    if cause := next((cause for pattern, cause in _PATTERNS.items() if re.fullmatch(pattern, text[:100])), None):
        return row, cause
    if is_rare:
        kind = "a row of totals or a footnote" if row >= len(values) - 4 else "a stray note or a header"
        return row, f"The other rows are numbers, so this may be {kind}: drop that row."
    return row, "Encode categories as numbers first, with get_dummies or to_dummies, or drop the column."
