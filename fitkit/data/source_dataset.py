"""Datasets whose rows are read by index when they are needed, and the parts of a row or of a batch."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fitkit.base.lists import can_stack, preferring_trees
from fitkit.base.text import counted, short_list
from fitkit.base.trees import PyTree, is_named_tuple, is_record, is_tree, map_named, named_arrays, named_leaves
from fitkit.data.arrays import ArrayLike, check_containers, check_not_masked, tensor_on_host
from fitkit.data.columns import source_row_in_order
from fitkit.data.dataset import Dataset, RowSource, arrays_of, find_classes, unchecked_batch
from fitkit.data.frames import is_arrow, pandas_index
from fitkit.data.labels import Classes
from fitkit.data.ragged.array import Ragged, values_of
from fitkit.data.ragged.padding import RowLengths
from fitkit.errors import DataError, ShapeError, warn
from fitkit.render.html import card, name_value_table


class SourceDataset(Dataset):
    """A dataset that reads its rows from a `RowSource` when they are needed.

    Its properties `x`, `y` and `weights` read every row each time that they are used.

    Attributes:
        row_numbers: The index in the source of each of this dataset's rows.
        allow_nan: Whether the rows may hold NaN and infinity.
    """

    def __init__(self, source: RowSource, classes: Classes | None, allow_nan: bool) -> None:
        _check_source(source)
        self.row_numbers = np.arange(len(source))
        self.allow_nan = allow_nan
        self._source = source
        self._given_classes = classes
        self._row_count = len(source)
        self._columns = {}
        # Subsets share these two, so that each row's length is read once, and all of them are padded alike.
        self._ragged_names: set[str] = set()
        self._lengths: dict[str, np.ndarray] = {}
        self._first_row = self.read([0])

    @property
    def x(self) -> PyTree:
        return self._read_whole("x")

    @property
    def y(self) -> PyTree:
        return self._read_whole("y")

    @property
    def weights(self) -> np.ndarray | None:
        return self._read_whole("weights")

    @property
    def index(self) -> np.ndarray:
        return self.row_numbers.copy()

    def read(self, rows: slice | list[int] | np.ndarray, *, allow_ragged: bool = False) -> Dataset:
        """Return these rows as one batch in memory. Its values are not checked."""
        numbers = self.row_numbers[rows].tolist()
        copies = []
        for number in numbers:
            row = self._read_row(number)
            copies.append(_copy_as_arrays(tuple(row), number))
        x, y, weights = map(preferring_trees, _stack_rows(copies, numbers, allow_ragged))
        return unchecked_batch(x, y, weights, self._columns, allow_ragged=allow_ragged)

    def is_ragged(self) -> bool:
        """Return whether the rows are known to differ in length, without reading any."""
        return bool(self._ragged_names) or _has_uneven_inputs(self._source)

    def row_lengths(self) -> RowLengths:
        """Return the lengths of the arrays whose rows differ in length. It reads each row that it has not read yet."""
        first_row = named_arrays(self._first_row.x, self._first_row.y)
        if not self._lengths:
            self._lengths.update({name: np.full(len(self._source), -1) for name in first_row})
        lengths = self._lengths
        unread = self.row_numbers[next(iter(lengths.values()))[self.row_numbers] < 0]
        for number in unread.tolist():
            x, y, _ = _copy_as_arrays(tuple(self._read_row(number)), number)
            arrays = named_arrays(x, y)
            if arrays.keys() != lengths.keys():
                raise ShapeError(
                    f"Row {number} of the source has the arrays {list(arrays)}, but row 0 has {list(lengths)}. Give "
                    "every row the same ones."
                )
            for name, array in arrays.items():
                if name.startswith("x") and array.shape[:1] == (0,):
                    raise DataError(f"Row {number} of the source has nothing in {name}. Leave out the empty rows.")
                lengths[name][number] = len(array) if array.ndim else 0
        for name, own in lengths.items():
            if np.ptp(own[own >= 0]):
                self._ragged_names.add(name)
        # The rows of a subset may be alike by chance, in a list whose inputs differ.
        names = self._ragged_names or {next(iter(lengths))}
        return RowLengths.by_name({name: own[self.row_numbers] for name, own in lengths.items() if name in names})

    def row_keys(self) -> np.ndarray:
        """Return a number for each row that the same row has in any dataset of this source. No row is read."""
        return np.array([hash((id(self._source), number)) for number in self.row_numbers.tolist()])

    def facts(self) -> dict[str, str]:
        """Return what is known of the rows besides their numbers, and must be the same on resuming."""
        return {}

    def __repr__(self) -> str:
        return f"Dataset({self._describe()})"

    def _repr_html_(self) -> str:
        arrays = {name: f"{array.dtype} {array.shape[1:]} a row" for name, array in arrays_of(self._first_row).items()}
        return card("Dataset", self._describe(), name_value_table(arrays))

    def _describe(self) -> str:
        return f"{counted(len(self), 'row')} of a {type(self._source).__name__}"

    def _read_row(self, number: int) -> "Parts":
        source: Any = self._source
        is_series = hasattr(source, "iloc") and pandas_index(source) is not None  # Its [i] goes by label.
        try:
            x, y, weights = _with_plain_mappings(split_item(source.iloc[number] if is_series else source[number]))
            # The first row, which is read when the dataset is made, fixes the order of the columns.
            x = source_row_in_order("x", x, self._columns)
            y = source_row_in_order("y", y, self._columns)
            return Parts(x, y, weights)
        except Exception as error:
            error.add_note(f"Raised while reading row {number} of the source.")
            raise

    def _read_whole(self, part: str) -> PyTree:
        """Return "x", "y" or "weights" for all rows, without holding the other parts in memory."""
        numbers = self.row_numbers.tolist()
        copies = [_copy_as_arrays(getattr(self._read_row(number), part), number) for number in numbers]
        return _stack_rows(copies, numbers, allow_ragged=True)

    def _keep_rows(self, rows: slice | np.ndarray) -> None:
        self.row_numbers = self.row_numbers[rows]

    def _settle_classes(self) -> None:
        self._classes_of_whole = {name: self._find_classes(name) for name in named_leaves("y", self._first_row.y)}

    def _chosen_classes(self, target: str) -> Classes | None:
        return self._given_classes

    def _find_classes(self, target: str) -> Classes | None:
        if self._given_classes or not find_classes(self._first_row, target):
            return self._given_classes
        if target in self._classes_of_whole:
            return self._classes_of_whole[target]
        labels = named_leaves("y", self.y)[target]
        return tuple(np.unique(values_of(labels)).tolist())


class Parts(NamedTuple):
    """The parts of one row or one batch, as the user gave them. A part that is absent is None."""

    x: PyTree
    y: PyTree = None
    weights: ArrayLike | None = None


def split_item(item: PyTree) -> Parts:
    """Return the parts of a source's row or of a stream's batch.

    A tuple or list holds them in order. A dict, a named tuple or a dataclass may hold them by name. Anything else is
    the inputs alone.
    """
    named = {} if type(item) is tuple else _fields_of(item)
    if "x" in named and named.keys() <= {"x", "y", "weights"}:
        return Parts(named["x"], named.get("y"), named.get("weights"))
    if isinstance(item, tuple | list):
        if not 1 <= len(item) <= 3:
            raise DataError(f"Expected (x, y) or (x, y, weights), but got a {type(item).__name__} of {len(item)}.")
        return Parts(*item)
    return Parts(item)


def _fields_of(item: PyTree) -> Mapping[str, PyTree]:
    """Return what a container holds by name, which is nothing if it has no names."""
    if is_named_tuple(item):
        return item._asdict()
    if is_record(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return item if isinstance(item, Mapping) else {}


def _check_source(source: RowSource) -> None:
    """Refuse what cannot be read by index, and what can but would not give rows."""
    found = f"The source is a {type(source).__name__}"
    if isinstance(source, str | bytes | os.PathLike):
        raise DataError(
            f"The source is the path {os.fsdecode(source)!r}, but from_source opens no files. Pass an object with "
            "__len__, and a __getitem__(i) that loads row i and returns (x, y); or load the arrays, for fk.Dataset."
        )
    if isinstance(source, Mapping) and source and 0 not in source:
        raise DataError(
            f"{found} with the keys [{short_list(list(source))}], but its rows must be numbered from 0. If these are "
            "splits, pass one of them. If they are whole arrays, use fk.Dataset(x, y)."
        )
    if hasattr(source, "toarray"):
        raise DataError(f"{found}, which has no length. Pass its rows, as in list(zip(matrix, y)).")
    if (hasattr(source, "iloc") and hasattr(source, "columns")) or is_arrow(source):
        raise DataError(f"{found}, whose [i] is a column and not a row. Use fk.Dataset(x, y), which takes frames.")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or not len(source):
        raise DataError(
            f"The source, a {type(source).__name__}, must have __len__ and __getitem__, and at least one row. "
            "For batches that can only be iterated, use fk.Stream."
        )
    if isinstance(source, tuple) and len(source) == 2 and all(getattr(item, "shape", ()) for item in source):
        warn(f"{found} of two arrays, which are read as two rows. If they are x and y, use fk.Dataset(x, y).")
    elif hasattr(source, "num_batches") and hasattr(source, "on_epoch_end"):
        warn(f"{found}, which gives whole batches, but each is read as one row. Use fk.Stream for batches.")


def _with_plain_mappings(row: Parts) -> Parts:
    """Return a row with dicts for other mappings, such as a tokenizer's result, which JAX cannot look into."""
    if not any(map(is_tree, row)):
        return row
    return Parts(*(map_named(lambda _, leaf: leaf, "", part, lambda value: isinstance(value, list)) for part in row))


def _copy_as_arrays(row: PyTree, number: int) -> PyTree:
    """Return a copy of a row, since a source may reuse its memory. A list is one array, if its items can be stacked."""
    return jax.tree.map(lambda value: _copy_of(value, number), row, is_leaf=_is_one_array)


def _is_one_array(value: PyTree) -> bool:
    return isinstance(value, list) and (not is_tree(value) or can_stack(value))


def _copy_of(value: ArrayLike, row_number: int) -> np.ndarray:
    if type(value) is np.ndarray or isinstance(value, np.generic | int | float | str):
        return np.array(value)
    name = f"Row {row_number} of the source"
    check_not_masked(name, value)
    if is_record(value):
        check_containers(name, value)
    if hasattr(value, "toarray"):
        raise DataError(f"{name} is a sparse {type(value).__name__}. Make it dense with .toarray().ravel().")
    return np.array(tensor_on_host(value).numpy() if hasattr(value, "detach") else value)


def _has_uneven_inputs(source: RowSource) -> bool:
    """Return whether a source is a list of `(x, y)` whose inputs differ in length. Others may be slow to read."""
    if type(source) is not list:
        return False
    inputs = (row[0] for row in source if type(row) is tuple)
    lengths = {len(x) for x in inputs if type(x) is list or (type(x) is np.ndarray and x.ndim)}
    return len(lengths) > 1


def _stack_rows(rows: list[PyTree], numbers: list[int], allow_ragged: bool) -> PyTree:
    """Stack the rows of a source along a new first axis. `numbers` names them in errors."""

    def stack(*values: np.ndarray) -> np.ndarray | Ragged:
        if allow_ragged and _differ_only_in_length(values):
            return Ragged.joined_rows(values)
        return np.stack(values)

    try:
        return jax.tree.map(stack, *rows)
    except ValueError as error:
        shapes = [str(jax.tree.map(np.shape, row)) for row in rows]
        odd = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        fix = "Only the first axis of an array, its length, may differ. Pad or crop the rows to one shape."
        if not allow_ragged:
            fix = (
                "Pad or crop the rows to one shape. fitkit pads them itself if it sees different lengths in a sample "
                "of the source, which includes the first row and the last: put such a row there."
            )
        raise ShapeError(
            f"Row {numbers[0]} of the source has the shapes {shapes[0]}, but row {numbers[odd]} has "
            f"{shapes[odd]}. {fix}"
        ) from error


def _differ_only_in_length(arrays: tuple[np.ndarray, ...]) -> bool:
    shapes = {array.shape for array in arrays}
    return len(shapes) > 1 and () not in shapes and len({shape[1:] for shape in shapes if shape[0]}) == 1
