"""Datasets whose rows are read by index when they are needed, and the parts of a row or of a batch."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from fitkit.base.text import counted
from fitkit.base.trees import PyTree, named_leaves
from fitkit.data.arrays import ArrayLike
from fitkit.data.dataset import Dataset, RowSource, arrays_of, find_classes, unchecked_batch
from fitkit.data.frames import pandas_index
from fitkit.data.labels import Classes
from fitkit.errors import DataError, ShapeError
from fitkit.render.html import card, name_value_table


class SourceDataset(Dataset):
    """A dataset that reads its rows from a `RowSource` when they are needed.

    Its properties `x`, `y` and `weights` read every row each time that they are used.

    Attributes:
        row_numbers: The index in the source of each of this dataset's rows.
        allow_nan: Whether the rows may hold NaN and infinity.
    """

    def __init__(self, source: RowSource, classes: Classes | None, allow_nan: bool) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or not len(source):
            raise DataError(
                f"The source, a {type(source).__name__}, must have __len__ and __getitem__, and at least one row. "
                "For batches that can only be iterated, use fk.Stream."
            )
        self.row_numbers = np.arange(len(source))
        self.allow_nan = allow_nan
        self._source = source
        self._given_classes = classes
        self._row_count = len(source)
        self._columns = {}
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

    def read(self, rows: slice | list[int] | np.ndarray) -> Dataset:
        """Return these rows as one batch in memory. Its values are not checked."""
        numbers = self.row_numbers[rows].tolist()
        copies = []
        for number in numbers:
            row = self._read_row(number)
            copies.append(_copy_as_arrays(tuple(row)))
        x, y, weights = _stack_rows(copies, numbers)
        # A row of a pandas frame is a series, whose index holds the names of the columns.
        names = pandas_index(row.x)
        return unchecked_batch(x, y, weights, None if names is None else {"x": tuple(map(str, names))})

    def __repr__(self) -> str:
        return f"Dataset({self._describe()})"

    def _repr_html_(self) -> str:
        arrays = {name: f"{array.dtype} {array.shape[1:]} a row" for name, array in arrays_of(self._first_row).items()}
        return card("Dataset", self._describe(), name_value_table(arrays))

    def _describe(self) -> str:
        return f"{counted(len(self), 'row')} of a {type(self._source).__name__}"

    def _read_row(self, number: int) -> "Parts":
        try:
            return parts_of(self._source[number])
        except Exception as error:
            error.add_note(f"Raised while reading row {number} of the source.")
            raise

    def _read_whole(self, part: str) -> PyTree:
        """Return "x", "y" or "weights" for all rows, without holding the other parts in memory."""
        numbers = self.row_numbers.tolist()
        copies = [_copy_as_arrays(getattr(self._read_row(number), part)) for number in numbers]
        return _stack_rows(copies, numbers)

    def _keep_rows(self, rows: slice | np.ndarray) -> None:
        self.row_numbers = self.row_numbers[rows]

    def _find_classes(self, target: str) -> Classes | None:
        if self._given_classes or not find_classes(self._first_row, target):
            return self._given_classes
        labels = named_leaves("y", self.y)[target]
        return tuple(np.unique(labels).tolist())


class Parts(NamedTuple):
    """The parts of one row or one batch, as the user gave them. A part that is absent is None."""

    x: PyTree
    y: PyTree = None
    weights: ArrayLike | None = None


def parts_of(item: PyTree) -> Parts:
    """Return the parts of a source's row or of a stream's batch.

    A tuple or list holds them in order, and a dict may hold them by name. Anything else is the inputs alone.
    """
    if isinstance(item, tuple | list):
        if not 1 <= len(item) <= 3:
            raise DataError(f"Expected (x, y) or (x, y, weights), but got a {type(item).__name__} of {len(item)}.")
        return Parts(*item)
    if isinstance(item, Mapping) and "x" in item and item.keys() <= {"x", "y", "weights"}:
        return Parts(item["x"], item.get("y"), item.get("weights"))
    return Parts(item)


def _copy_as_arrays(row: PyTree) -> PyTree:
    """Return a copy of a row, since a source may reuse its memory. A list counts as one array."""
    return jax.tree.map(np.array, row, is_leaf=lambda value: isinstance(value, list))


def _stack_rows(rows: list[PyTree], numbers: list[int]) -> PyTree:
    """Stack the rows of a source along a new first axis. `numbers` names them in errors."""
    try:
        return jax.tree.map(lambda *values: np.stack(values), *rows)
    except ValueError as error:
        shapes = [str(jax.tree.map(np.shape, row)) for row in rows]
        odd = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise ShapeError(
            f"Row {numbers[0]} of the source has the shapes {shapes[0]}, but row {numbers[odd]} has "
            f"{shapes[odd]}. Pad or crop the rows to one shape."
        ) from error
