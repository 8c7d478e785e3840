"""Frames: their values, the names of their columns and rows, and why a column may not hold numbers.

A frame is any table with named columns: one of pandas or Polars, an Arrow table or batch, or a structured array.
"""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from fitkit.base.arguments import Unchecked
from fitkit.errors import DataError, warn

# None of the libraries is imported. Their objects are recognized by their attributes.
Frame: TypeAlias = Any
Series: TypeAlias = Any
PandasIndex: TypeAlias = Any

# The names of a frame's columns, in order.
Columns = tuple[str, ...]
# What identifies each row: a pandas index, or else an array of positions.
RowLabels: TypeAlias = Any

DATE_PATTERN = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*"

# What a text that should be a number looks like, and the likely cause with its fix. The first match counts.
_CAUSES_BY_PATTERN = {
    r".*[;\t|].*": 'The file seems to have another separator: read it with sep=";", or whichever it is.',
    r"[-+]?\d{1,3},\d{3}": 'This is a decimal comma, or parts thousands: read it with decimal="," or thousands=",".',
    r"[-+]?[\d. ]*\d,\d+([eE][-+]?\d+)?": 'This looks like a decimal comma: read the file with decimal=",".',
    r"[-+]?\d{1,3}([,'\s]\d{3})+([.,]\d+)?": "The thousands seem to be parted: read the file with thousands=.",
    DATE_PATTERN: "This looks like a date: turn it into days since a start, or drop it.",
    r"(?i)|-+|\?|#?n/?a|null|none|missing|#.*!": "This seems to mark a missing value: fill it in, or drop the row.",
    r"[\u2212\u2013][\d.,]+|\([\d.,]+\)|[\d.,]+-": 'This seems to be a negative number: write it with "-" in front.',
    r"\W{1,4}\d[\d.,]*\W?|-?\d[\d.,]*\D{1,5}": "The number has a unit or a sign on it: strip that, and convert it.",
}

STANDARDIZE_ADVICE = (
    "A model with prepare=fk.Standardize(train) does so for its inputs before they are rounded, and needs no more. "
    "Its ensembles and exports round them first."
)
TABLE_ADVICE = (
    "A frame with text, dates or gaps can be passed as it is to a model that is compiled with "
    'prepare=fk.Table(train_frame, target="...").'
)


def is_frame(value: object) -> bool:
    """Return whether a value is a table with named columns."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None and value.ndim == 1
    return is_arrow(value) or (hasattr(value, "to_numpy") and hasattr(value, "columns"))


def is_arrow(value: object) -> bool:
    """Return whether a value is an Arrow table or record batch."""
    # The class is asked, because a pandas frame gives its columns as attributes.
    return hasattr(type(value), "column_names") and hasattr(type(value), "schema")


def without_arrow_dictionary(value: Any) -> Any:
    """Return a dictionary-encoded Arrow column as a plain one, since NumPy would read its nulls as some category."""
    arrow_type: Any = value.type if hasattr(type(value), "null_count") and hasattr(type(value), "type") else None
    return value.cast(arrow_type.value_type) if hasattr(arrow_type, "index_type") else value


def is_categorical(value: object) -> bool:
    """Return whether a value has the categorical type of pandas or Polars."""
    if isinstance(value, np.ndarray):
        return False
    return str(getattr(value, "dtype", "")).lower().startswith("categor")


def column_names(frame: Frame) -> Columns | None:
    """Return the names of a frame's columns, or None if it has none or is not a frame."""
    if not is_frame(frame):
        return None
    return tuple(map(str, _column_keys(frame))) or None


def _column_keys(frame: Frame) -> Sequence[object]:
    """Return what a frame calls its columns. In pandas that need not be text."""
    if isinstance(frame, np.ndarray):
        return frame.dtype.names or ()
    return frame.column_names if is_arrow(frame) else frame.columns


def select_columns(frame: Frame, names: Columns) -> Frame:
    """Return a frame with only the columns of these names, in the frame's own order."""
    wanted = set(names)
    keys = [key for key in _column_keys(frame) if str(key) in wanted]
    return frame.select(keys) if is_arrow(frame) else frame[keys]


def column_values(frame: Frame, number: int) -> np.ndarray:
    """Return the column at a position, as an array of whatever it holds."""
    if isinstance(frame, np.ndarray):
        return frame[_column_keys(frame)[number]]  # type: ignore[call-overload]
    if is_arrow(frame):
        return np.asarray(without_arrow_dictionary(frame.column(number)))
    series = frame.iloc[:, number] if hasattr(frame, "iloc") else frame[:, number]
    if type(series.dtype).__name__ in ("Date", "Datetime", "Duration"):
        return _polars_times(series)
    return np.asarray(series.to_numpy())


def _polars_times(series: Series) -> np.ndarray:
    """Return what `to_numpy` would. Under NumPy 2, that call ends the process in Polars 1.0."""
    kind = "timedelta64" if type(series.dtype).__name__ == "Duration" else "datetime64"
    ticks = series.to_physical().cast(int).fill_null(np.iinfo(np.int64).min)  # The least integer stands for NaT.
    return ticks.to_numpy().view(f"{kind}[{getattr(series.dtype, 'time_unit', 'D')}]")


def pandas_index(value: object) -> PandasIndex | None:
    """Return the index of a pandas frame or series, or None for any other value."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None  # A list has an `index` too, which is a method.


def first_pandas_index(values: Mapping[str, object]) -> PandasIndex | None:
    """Return the index of the first pandas object among these named values, or None if there is none."""
    return next((index for value in values.values() if (index := pandas_index(value)) is not None), None)


def check_same_rows(values: Mapping[str, object]) -> None:
    """Raise a DataError if the pandas objects among these named values have different indexes."""
    indexes = [(name, index) for name, value in values.items() if (index := pandas_index(value)) is not None]
    if not indexes:
        return
    first_name, first_index = indexes[0]
    for name, index in indexes[1:]:
        if not index.equals(first_index):
            raise DataError(
                f"{first_name} and {name} have different indexes, so their rows may not belong together. Align "
                f"them with {name}.loc[{first_name}.index], or pair them by position with {name}.to_numpy()."
            )


def warn_if_in_another_order(name: str, value: object, index: RowLabels) -> None:
    """Warn if a pandas object, which is to be paired with rows by position, has their `index` in another order."""
    theirs = pandas_index(value)
    if theirs is not None and hasattr(index, "equals") and not theirs.equals(index) and set(theirs) == set(index):
        warn(
            f"{name} has the index of these rows in another order, but rows are paired by position. Align them with "
            f"{name}.loc[rows.index], or if you mean this, pass {name}.to_numpy()."
        )


def warn_of_choice_by_label(chosen: Any, index: RowLabels) -> None:
    """Warn if a choice among rows with this `index` would give other rows in pandas than it does by position."""
    if not hasattr(index, "equals"):
        return
    if pandas_index(chosen) is not None and chosen.dtype.kind == "b":
        warn_if_in_another_order("mask", chosen, index)
    # An index named "row" is that of `Predictions.to_pandas`, which holds positions.
    elif hasattr(chosen, "get_indexer") and chosen.name != "row" and chosen.isin(index).all():
        is_in_range = chosen.dtype.kind in "iu" and ((chosen >= 0) & (chosen < len(index))).all()
        if is_in_range and not index[chosen].equals(chosen):
            warn(
                "Rows are chosen by position, but these numbers are a pandas index, and are labels of other rows. "
                "Choose them with rows[rows.index.isin(labels)], or if you mean positions, pass labels.to_numpy()."
            )


def frame_to_array(name: str, frame: Frame, *, allow_text: bool) -> np.ndarray:
    """Return a frame's values as an array of numbers. With `allow_text`, a single column is returned as it is."""
    names = column_names(frame) or ()
    if not names or not len(frame):
        return np.empty((len(frame), len(names)))
    if len(names) == 1:
        column = column_values(frame, 0)
        if _holds_arrays(column) and not _has_polars_struct(frame):
            return column
        if allow_text and not _holds_arrays(column):
            return frame.to_numpy() if hasattr(frame, "to_numpy") else column[:, None]
    types = {str(dtype) for dtype in getattr(frame, "dtypes", ())}
    has_one_type = len(types) == 1 and "category" not in types  # pandas would cast a missing category to an integer.
    if has_one_type and not _holds_arrays(column_values(frame, 0)):
        table = frame.to_numpy()
        if table.dtype.kind in "biuf":
            return table

    columns = []
    for number, column_name in enumerate(names):
        column = column_values(frame, number)
        if _holds_arrays(column):
            raise DataError(
                f"{name} has several values in each cell of the column {column_name!r}, but a cell must hold one "
                "number. Spread them over columns of their own (in Polars, unnest a struct, which .arr.to_struct() "
                "makes of an array), or pass that column as another input, in a dict."
            )
        columns.append(as_numbers(name, column, f", column {column_name!r}", names))
    table = np.stack(columns, 1)
    if table.dtype.kind == "f":
        for column, column_name in zip(columns, names, strict=True):
            _check_integers_fit_float32(name, column, column_name)
    return table


def _has_polars_struct(frame: Frame) -> bool:
    """Return whether a column has named fields, which NumPy would take by position."""
    return any(str(dtype).startswith("Struct") for dtype in getattr(frame, "dtypes", ()))


def _holds_arrays(column: np.ndarray) -> bool:
    """Return whether a column's cells hold several values each, as one of embeddings does."""
    return column.ndim > 1 or isinstance(column[0], np.ndarray | list | tuple | dict)


def _check_integers_fit_float32(name: str, column: np.ndarray, column_name: str) -> None:
    """Check a column of integers that becomes float32 because it shares its array with a column of floats."""
    if column.dtype.kind not in "iu" or jax.config.values["jax_enable_x64"]:
        return
    row = int(abs(column.astype(float)).argmax())
    magnitude = abs(int(column[row]))
    found = f"{name} has {column[row]} at row {row}, column {column_name!r}"
    fix = "Subtract an offset, or drop the column if it is an id."
    if magnitude >= 2**31:
        raise DataError(f"{found}, which does not fit 32 bits. {fix}")
    if magnitude > 2**24:
        warn(f"{found}, which float32 will round. {fix}")


def as_numbers(name: str, column: np.ndarray, location: str = "", columns: Columns = ()) -> np.ndarray:
    """Return one column of any type as numbers, with NaN for what is missing, or raise a DataError that says why not.

    `location` follows the row's number in the error. `columns`, the names of all columns, helps to guess the cause.
    """
    if column.dtype.kind in "biufc":
        return column
    values = [None if is_missing(value) else value for value in column.tolist()]
    first = next((value for value in values if value is not None), None)
    or_a_table = f" {TABLE_ADVICE}" if location and name.startswith("x") else ""
    if hasattr(first, "todense"):
        raise DataError(
            f"{name} is sparse, but it must be dense. Convert it with .toarray() or .todense(), after joining any "
            "separate rows with scipy.sparse.vstack. If it is too large, pass its rows to fk.Dataset.from_source."
        )
    if column.dtype.kind in "Mm" or hasattr(first, "isoformat") or hasattr(first, "total_seconds"):
        raise DataError(
            f"{name} has dates or times, such as {column[0]} at row 0{location}, but it must hold numbers. Turn them "
            f"into numbers, such as days since a start, or drop them.{or_a_table}"
        )
    if not all(value is None or isinstance(value, numbers.Number | np.bool_) for value in values):
        row, cause = why_not_numbers(values, columns)
        text = str(values[row])[:80]
        raise DataError(f"{name} has {text!r} at row {row}{location}, but it must hold numbers. {cause}{or_a_table}")

    exact = np.array(values)
    if exact.dtype.kind in "biuf":
        return exact
    return np.array([np.nan if value is None else value for value in values], float)


def is_missing(value: object) -> bool:
    """Return whether a cell is empty: None, NaN, or one of pandas' own marks."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and value != value


def why_not_numbers(values: Sequence[object], columns: Sequence[str] = ()) -> tuple[int, str]:
    """Guess why a column holds text. Return the row that shows the problem best, and the likely cause with its fix."""
    bad_rows = [row for row, value in enumerate(values) if value is not None and not _reads_as_number(value)]
    if not bad_rows:
        return 0, "These are numbers stored as text: convert them with .astype(float)."
    row = bad_rows[0]
    text = str(values[row]).strip()
    is_rare = len(bad_rows) <= 3 and len(values) > 2 * len(bad_rows)

    has_unnamed_columns = sum(name.startswith("Unnamed:") for name in columns) > 1
    starts_with_words = is_rare and row == 0 and not re.search(r"\d", text)
    if has_unnamed_columns or starts_with_words:
        return row, "A title row or a row of units may be in the way of the header: read the file with skiprows=."
    for pattern, cause in _CAUSES_BY_PATTERN.items():
        if re.fullmatch(pattern, text[:100]):
            return row, cause
    if is_rare:
        kind = "a row of totals or a footnote" if row >= len(values) - 4 else "a stray note or a header"
        return row, f"The other rows are numbers, so this may be {kind}: drop that row."
    return row, "Encode categories as numbers first, with get_dummies or to_dummies, or drop the column."


def _reads_as_number(value: Unchecked) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True
