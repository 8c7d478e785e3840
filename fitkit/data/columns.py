"""The names of columns: matching a table to the model's by name, and noticing a header that was misread."""

import re
from collections.abc import Mapping

import numpy as np

from fitkit.base.extras import import_optional
from fitkit.base.text import plain_spelling, short_list
from fitkit.base.trees import Leaf, PyTree, RowList, is_named_tuple, map_named
from fitkit.data.frames import (
    DATE_PATTERN,
    Columns,
    Frame,
    column_names,
    column_values,
    frame_to_array,
    is_frame,
    pandas_index,
    select_columns,
)
from fitkit.data.memmap import take_columns
from fitkit.data.ragged.array import map_values, values_of
from fitkit.errors import DataError, warn

# A number as the name of a column. pandas and Polars add a suffix to a name that occurs again.
_NUMBER_NAME = re.compile(r"\s*([-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:\.\d+|_duplicated_\d+)?\s*")
_YEARS = range(1800, 2200)
# A row of this many values is hardly ever in order by chance.
_MIN_PLAINLY_ORDERED = 8
_SAMPLED_ROWS = 256


def only_columns(value: Frame, expected: Columns | None) -> Frame:
    """Return a table without the columns that are not expected, or raise a DataError if it lacks one.

    One row of a table, such as `frame.iloc[0]`, becomes a table, and so does a list of such rows.
    Other values are returned as they are.
    """
    if not expected:
        return value
    value = _row_as_table(value, expected)
    found = column_names(value)
    if found is None:
        return value
    _require_columns("inputs", found, expected)
    return select_columns(value, expected) if set(found) > set(expected) else value


def is_list_of_series(value: object) -> bool:
    """Return whether a value is a list of pandas series with text labels, as the rows of a frame are."""
    return isinstance(value, list) and bool(value) and all(_has_named_entries(item) for item in value)


def _has_named_entries(value: object) -> bool:
    labels = pandas_index(value)
    # The labels of a window of one column are times or positions, and are not names.
    if labels is None or is_frame(value) or labels.inferred_type != "string":
        return False
    return not re.fullmatch(DATE_PATTERN, str(labels[0]))


def _row_as_table(value: Frame, expected: Columns) -> Frame:
    if is_list_of_series(value):
        return import_optional("pandas", "pandas").DataFrame(value)
    if isinstance(value, list) and value and set(expected) <= _entries_by_name(value[0]).keys():
        rows = [_entries_by_name(row) for row in value]
        return RowList([row.get(name) for name in expected] for row in rows)
    if _is_record(value):
        return np.asarray(value).reshape(1)
    labels = pandas_index(value)
    if labels is None or is_frame(value):
        return value
    if labels.inferred_type == "string":
        is_row = labels.isin(expected).any()
    else:  # A column's index may hold the same numbers as the names 0, 1, 2, and more.
        is_row = len(labels) == len(expected) and set(map(str, labels)) == set(expected)
    return value.to_frame().T.infer_objects() if is_row else value


def _entries_by_name(row: object) -> Mapping[str, object]:
    """Return the values of a row that is a dict or a named tuple, as `to_dict` and `itertuples` give them."""
    if is_named_tuple(row):
        return row._asdict()  # type: ignore[attr-defined]
    return row if isinstance(row, Mapping) else {}


def rows_in_one_order(name: str, rows: Leaf) -> tuple[Leaf, Columns | None]:
    """Return a list of rows that name their values, all in the first row's order, together with those names.

    Such rows are records, or a frame's rows or windows. Any other value is returned as it is, with None.
    """
    if hasattr(type(rows), "struct") and str(getattr(rows, "dtype", "")).startswith("Struct"):  # A series of Polars.
        table = rows.struct.unnest()
        return table, column_names(table)
    names = _names_in(rows[0]) if isinstance(rows, list) and rows else None
    if not names:
        return rows, None
    if isinstance(rows[0], Mapping) and all(isinstance(row, Mapping) for row in rows):
        names = tuple(dict.fromkeys(key for row in rows for key in row))
        return RowList([row.get(key) for key in names] for row in rows), names
    found = [_names_in(row) or () for row in rows]
    if all(own == names for own in found):
        return rows, names
    if any(sorted(own) != sorted(names) for own in found):  # Labels that vary from row to row are not names.
        return rows, None
    what = f"rows of {name}"
    return RowList(in_order(what, np.asarray(row), own, names) for row, own in zip(rows, found, strict=True)), names


def _names_in(row: Leaf) -> Columns | None:
    if is_frame(row):
        return column_names(row)
    names = tuple(row.index if _has_named_entries(row) else _entries_by_name(row))
    # `itertuples` puts names such as "_1" in place of those that are not identifiers.
    is_renamed = is_named_tuple(row) and any(name.startswith("_") for name in names)
    return None if is_renamed or not all(isinstance(name, str) for name in names) else names


def source_row_in_order(name: str, row: PyTree, columns: dict[str, Columns]) -> PyTree:
    """Return the part `name` of a source's row, with what it has taken from tables as dense arrays.

    That is a row of a frame or of a sparse matrix, or a window of a frame. Its columns are put in the order that
    `columns` has for its name. If it has none yet, this row's order is added to it.
    """

    def convert(leaf_name: str, value: Leaf) -> Leaf:
        if hasattr(type(value), "toarray"):
            return value.toarray()[0] if value.ndim == 2 and value.shape[0] == 1 else value.toarray()
        array, names = _values_and_names(leaf_name, value)
        if names is None:
            return value
        return in_order(f"values of {leaf_name} in a row", array, names, columns.setdefault(leaf_name, names))

    return map_named(convert, name, row)


def _values_and_names(name: str, value: Leaf) -> tuple[Leaf, Columns | None]:
    """Return a value as an array with the names along its last axis, or else as it is with None."""
    if _is_record(value):
        values, names = _values_and_names(name, np.asarray(value).reshape(1))
        return values[0], names
    if is_frame(value):
        return frame_to_array(name, value, allow_text=name.startswith("y")), column_names(value)
    return (np.asarray(value), tuple(value.index)) if _has_named_entries(value) else (value, None)


def _is_record(value: object) -> bool:
    return isinstance(value, np.void) and value.dtype.names is not None


def in_order(what: str, array: np.ndarray, found: Columns | None, expected: Columns | None) -> np.ndarray:
    """Return an array whose columns are named `found` with its columns in the `expected` order.

    If either has no names, the columns are taken as they come. `what` names the array in errors.
    """
    if found is None or expected is None or found == expected:
        return array
    if repeated := [name for name in expected if found.count(name) > 1 or expected.count(name) > 1]:
        raise DataError(
            f"The {what} cannot be matched by name, since the column {repeated[0]!r} occurs twice. Rename it."
        )
    _require_columns(what, found, expected)
    order = [found.index(name) for name in expected]
    return map_values(lambda values: take_columns(values, order), array)


def _require_columns(what: str, found: Columns, expected: Columns) -> None:
    present = set(found)
    missing = [name for name in expected if name not in present]
    if not missing:
        return
    others = [name for name in found if name not in expected]
    by_spelling = {plain_spelling(name): name for name in others}
    misspelled = [name for name in missing if plain_spelling(name) in by_spelling]
    if misspelled:
        name = misspelled[0]
        alike = by_spelling[plain_spelling(name)]
        fix = f"They have {alike!r}, which differs only in spaces or case: rename it {name!r}."
    elif others:
        fix = f"Add them, or rename them if they are among [{short_list(others, 20)}]."
    else:
        fix = "Add them."
    raise DataError(f"The {what} lack the columns [{short_list(missing, 20)}], which the model was trained on. {fix}")


def column_equal_to(x: Leaf, y: Leaf) -> str | None:
    """Return the name of the series `y` if it is also one of several columns of `x`, and otherwise None."""
    name = getattr(y, "name", None)
    columns = column_names(x) or ()
    if not isinstance(name, str) or len(columns) < 2 or columns.count(name) != 1:
        return None
    # A shifted or transformed column keeps its name too, and is another quantity.
    return name if np.array_equal(column_values(x, columns.index(name)), np.asarray(y)) else None


def warn_of_misread_header(columns: Mapping[str, Columns], arrays: Mapping[str, np.ndarray]) -> None:
    """Warn if the names of a table's columns suggest that its file was misread. Both are keyed by the array's name."""
    for array_name, names in columns.items():
        if unnamed := [name for name in names if name.startswith("Unnamed: ") or not name]:
            warn(f"The column {unnamed[0]!r} had no name. If it is a saved index, read the file with index_col=0.")
            return
        if _names_look_like_a_row(names, values_of(arrays[array_name])):
            warn(
                f"The columns of {array_name} are named {short_list(names, 4)}, so the header may be a row of data, "
                "which is then lost. If the file has no header, read it with header=None (in Polars, "
                'has_header=False). If these are the names, put a word in them, as with .add_prefix("at_").'
            )
            return


def _names_look_like_a_row(names: Columns, table: np.ndarray) -> bool:
    """Return whether the names are all numbers, but are not positions, years or the points of a scale."""
    matches = [match for name in names if (match := _NUMBER_NAME.fullmatch(name))]
    if len(matches) < len(names) or table.dtype.kind not in "biuf":
        return False
    numbers = np.array([float(match[1].replace(",", ".")) for match in matches])
    if not np.isfinite(numbers).all():
        return False
    steps = np.diff(numbers)
    sorted_steps = np.diff(np.sort(numbers))
    are_distinct = (sorted_steps > 0).all()
    are_evenly_spaced = len(numbers) > 2 and np.allclose(sorted_steps, sorted_steps[0], rtol=0.01, atol=0)
    if are_distinct and are_evenly_spaced:
        return False
    if are_distinct and all(name.isdecimal() for name in names):
        are_positions = numbers.max() < 2 * len(numbers)
        if are_positions or (steps > 0).all() or all(int(number) in _YEARS for number in numbers):
            return False
    is_in_order = (steps > 0).all() or (steps < 0).all()
    if not is_in_order:
        return True
    return len(numbers) < _MIN_PLAINLY_ORDERED and _could_be_a_row_of(table, numbers)


def _could_be_a_row_of(table: np.ndarray, numbers: np.ndarray) -> bool:
    """Return whether each number lies near the values of its column."""
    sample = np.asarray(table[:: max(1, len(table) // _SAMPLED_ROWS)], float).reshape(-1, len(numbers))
    low = np.fmin.reduce(sample)
    high = np.fmax.reduce(sample)
    with np.errstate(invalid="ignore"):
        margin = 2 * (high - low)
        return bool(((low - margin <= numbers) & (numbers <= high + margin)).all())
