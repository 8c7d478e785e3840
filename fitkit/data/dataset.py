"""Rows of inputs, with optional targets and weights."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fitkit.base.arguments import flag, number_within, seed_number
from fitkit.base.text import counted, some
from fitkit.base.trees import map_leaves, map_named, named_arrays, named_leaves
from fitkit.data.arrays import as_array, check_values, check_weights, is_text, row_selection, take_rows
from fitkit.data.frames import Columns, check_same_rows, column_names, is_categorical
from fitkit.data.labels import Classes, given_classes
from fitkit.data.memmap import Selection, is_on_disk
from fitkit.data.splitting import class_numbers, stratified_tail
from fitkit.errors import DataError, ShapeError, warn
from fitkit.render.html import card, name_value_table

_VALUES_IN_A_GLANCE = 1 << 22


class Dataset:
    """Arrays of any rank whose first axis is the rows. They are checked here, and not copied.

    `x` and `y` are arrays, lists, frames, CPU tensors or memory maps, or dicts and tuples of them. A dict `x` reaches
    the module as keywords, and a tuple as positional arguments. `weights` has one number per row, and reaches the
    loss and the metrics. NaN and infinity in `x` or `y` are refused unless `allow_nan` is set.

    >>> train, valid = Dataset(np.zeros((10, 3)), np.arange(10)).split(0.2, shuffle=False)
    >>> len(train), valid.y.tolist()
    (8, [8, 9])
    """

    def __init__(self, x: Any, y: Any = None, *, weights: Any = None, allow_nan: bool = False) -> None:
        self._convert(x, y, weights)
        self._check_values(flag("allow_nan", allow_nan))
        if unnamed := [name for names in self._columns.values() for name in names if name.startswith("Unnamed: ")]:
            warn(f"The column {unnamed[0]!r} had no name. If it is a saved index, read the file with index_col=0.")

    @staticmethod
    def from_source(source: Any, *, classes: Sequence[str] | None = None, allow_nan: bool = False) -> "Dataset":
        """Rows that are read when needed, in a background thread, as `source[i] -> (x, y[, weight])`.

        Each is checked as it arrives. `classes` names the outputs in order; for text labels it spares a first pass.
        """
        return SourceDataset(source, given_classes(classes), flag("allow_nan", allow_nan))

    @staticmethod
    def _of_batch(x: Any, y: Any = None, weights: Any = None) -> "Dataset":
        """Its values are left to be checked together with those of other batches."""
        batch = Dataset.__new__(Dataset)
        batch._convert(x, y, weights)
        return batch

    def _convert(self, x: Any, y: Any, weights: Any) -> None:
        given: dict[str, Any] = {}
        arrays: dict[str, np.ndarray] = {}

        def convert(name: str, value: Any) -> np.ndarray:
            given[name], arrays[name] = value, as_array(name, value, allow_text=name.startswith("y"))
            return arrays[name]

        self._x, self._y = map_named(convert, "x", x), map_named(convert, "y", y)
        if not any(name.startswith("x") for name in arrays):
            raise DataError(f"x is {x!r}, but it must hold at least one array.")
        self._weights = None if weights is None else _one_a_row(convert("weights", weights))
        (first, inputs), *others = arrays.items()
        self._count = len(inputs)
        for name, array in others:
            if len(array) != len(inputs):
                raise ShapeError(
                    f"{first} has {len(inputs)} rows but {name} has {len(array)} (shapes {inputs.shape} and "
                    f"{array.shape}). They need the same length, with the rows on the first axis."
                )
        given = {name: value for name, value in given.items() if not isinstance(value, np.ndarray)}
        self._columns: dict[str, Columns] = {k: names for k, value in given.items() if (names := column_names(value))}
        self._categorical = {name for name, value in given.items() if is_categorical(value)}
        check_same_rows(given)

    def _check_values(self, allow_nan: bool) -> None:
        for name, array in named_arrays(self._x, self._y).items():
            check_values(name, array, allow_nan=allow_nan, columns=self._columns.get(name))
        check_weights(self._weights)

    @property
    def x(self) -> Any:
        return self._x

    @property
    def y(self) -> Any:
        return self._y

    @property
    def weights(self) -> np.ndarray | None:
        return self._weights

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Any) -> "Dataset":
        """Select rows by a number, a slice, a list of numbers or a mask. What is on disk stays there."""
        indices, subset = row_selection(indices, len(self)), copy.copy(self)
        subset._count = len(range(len(self))[indices] if isinstance(indices, slice) else indices)
        if not subset._count:
            raise DataError(f"The selection holds no rows of the {len(self)}. A Dataset needs at least one.")
        subset._keep(indices)
        return subset

    def _keep(self, rows: slice | np.ndarray) -> None:
        def select(array: Any) -> Any:
            if isinstance(rows, slice) and isinstance(array, np.ndarray):
                return array[rows]
            if is_on_disk(array):
                return Selection(array, np.arange(len(array))[rows])
            return take_rows(array, np.asarray(rows), array.dtype)

        self._x, self._y = map_leaves(select, self._x), map_leaves(select, self._y)
        self._weights = None if self._weights is None else self._weights[rows]

    def _classes(self, name: str) -> Classes | None:
        """The sorted distinct labels of a target that is text or categorical."""
        labels = named_leaves("y", self._y).get(name)
        if labels is None or not (is_text(labels) or name in self._categorical):
            return None
        classes = tuple(np.unique(np.asarray(labels)).tolist())
        return None if classes == tuple(range(len(classes))) else classes

    def _arrays(self) -> dict[str, Any]:
        return named_arrays(self._x, self._y, self._weights)

    def __repr__(self) -> str:
        return f"Dataset({', '.join(f'{name}={a.dtype}{list(a.shape)}' for name, a in self._arrays().items())})"

    def _repr_html_(self) -> str:
        held = {name: _glance(array) for name, array in self._arrays().items()}
        columns = {f"columns of {name}": some(names) for name, names in self._columns.items()}
        return card("Dataset", counted(len(self), "row"), name_value_table(held | columns))

    def split(
        self, fraction: float, *, seed: int = 0, stratify: bool = False, shuffle: bool = True
    ) -> tuple["Dataset", "Dataset"]:
        """Return (train, valid), with `fraction` of the rows in valid. Each keeps the rows' order.

        `shuffle=False` holds out the tail, as time series need. `stratify=True` keeps each class's share.
        """
        held_out = round(number_within("fraction", fraction, 0, 1) * len(self))
        if not 0 < held_out < len(self):
            raise DataError(
                f"A fraction of {fraction} holds out {held_out} of {len(self)} rows, which leaves one side "
                "with no rows. Choose a fraction that gives each side at least one."
            )
        generator = np.random.default_rng(seed_number(seed))
        shuffle, stratify = flag("shuffle", shuffle), flag("stratify", stratify)
        if not shuffle and not stratify:
            return self[:-held_out], self[-held_out:]
        order = generator.permutation(len(self)) if shuffle else np.arange(len(self))
        chosen = stratified_tail(order, class_numbers(self.y), held_out) if stratify else order[-held_out:]
        is_valid = np.zeros(len(self), bool)
        is_valid[chosen] = True
        return self[~is_valid], self[is_valid]


class SourceDataset(Dataset):
    """`x`, `y` and `weights` read every row."""

    def __init__(self, source: Any, classes: Classes | None, allow_nan: bool) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or not len(source):
            raise DataError(
                f"The source, a {type(source).__name__}, must have __len__ and __getitem__, and at least one row. "
                "For batches that can only be iterated, use fk.Stream."
            )
        self._source, self._given_classes, self.allow_nan = source, classes, allow_nan
        self.row_numbers, self._count, self._columns = np.arange(len(source)), len(source), {}
        self._example = self.read([0])

    def read(self, rows: Any, part: int | None = None) -> Any:
        """A batch, or just its x (0), y (1) or weights (2)."""
        numbers, items = self.row_numbers[rows].tolist(), []
        for number in numbers:
            try:
                item = parts_of(self._source[number])
            except Exception as error:
                error.add_note(f"Raised while reading row {number} of the source.")
                raise
            kept = item if part is None else item[part]
            items.append(jax.tree.map(np.array, kept, is_leaf=lambda value: isinstance(value, list)))
        try:
            stacked = jax.tree.map(lambda *values: np.stack(values), *items)
        except ValueError as error:
            shapes = [str(jax.tree.map(np.shape, item)) for item in items]
            other = next((place for place, shape in enumerate(shapes) if shape != shapes[0]), 0)
            raise ShapeError(
                f"Row {numbers[0]} of the source has the shapes {shapes[0]}, but row {numbers[other]} has "
                f"{shapes[other]}. Pad or crop the rows to one shape."
            ) from error
        if part is not None:
            return stacked
        batch = Dataset._of_batch(*stacked)
        if hasattr(labels := getattr(item[0], "index", None), "equals"):  # A row of a frame.
            batch._columns["x"] = tuple(map(str, labels))  # type: ignore[arg-type]
        return batch

    x = property(lambda self: self.read(slice(None), 0))
    y = property(lambda self: self.read(slice(None), 1))
    weights = property(lambda self: self.read(slice(None), 2))

    def _keep(self, rows: slice | np.ndarray) -> None:
        self.row_numbers = self.row_numbers[rows]

    def _classes(self, name: str) -> Classes | None:
        if self._given_classes or not self._example._classes(name):
            return self._given_classes
        return tuple(np.unique(named_leaves("y", self.y)[name]).tolist())

    def __repr__(self) -> str:
        return f"Dataset({counted(len(self), 'row')} of a {type(self._source).__name__})"

    def _repr_html_(self) -> str:
        rows = {name: f"{array.dtype} {array.shape[1:]} a row" for name, array in self._example._arrays().items()}
        return card(
            "Dataset", f"{counted(len(self), 'row')} of a {type(self._source).__name__}", name_value_table(rows)
        )


def parts_of(item: Any) -> tuple[Any, Any, Any]:
    """x, y and weights of what a source or a stream gives. Anything but a short sequence or such a dict is x."""
    if isinstance(item, tuple | list):
        if not 1 <= len(item) <= 3:
            raise DataError(f"Expected (x, y) or (x, y, weights), but got a {type(item).__name__} of {len(item)}.")
        x, y, weights = (*item, None, None)[:3]
        return x, y, weights
    if isinstance(item, Mapping) and "x" in item and item.keys() <= {"x", "y", "weights"}:
        return item["x"], item.get("y"), item.get("weights")
    return item, None, None


def _glance(array: Any) -> str:
    """The type, the shape, and the range or the labels of the first rows."""
    sample = array[: max(1, _VALUES_IN_A_GLANCE * len(array) // array.size)]
    if is_text(array):
        values = some(np.unique(sample).tolist(), 6)
    else:
        values = " to ".join(f"{pick.reduce(sample, axis=None).item():.4g}" for pick in (np.fmin, np.fmax))
    where = f" in the first {counted(len(sample), 'row')}" if len(sample) < len(array) else ""
    return f"{'text' if is_text(array) else array.dtype} {array.shape}, {values}{where}"


def _one_a_row(weights: np.ndarray) -> np.ndarray:
    if weights.size != len(weights):
        raise ShapeError(f"weights has shape {weights.shape}, but it needs one number a row: ({len(weights)},).")
    return weights.reshape(-1)


def arrays_of(data: Dataset) -> dict[str, Any]:
    """Return every array of a dataset by its name, such as "x['image']", "y" or "weights"."""
    return data._arrays()


def columns_of(data: Dataset) -> dict[str, Columns]:
    """Return the column names of each array that came from a frame, by the array's name."""
    return data._columns


def check_dataset(data: Dataset, *, allow_nan: bool) -> None:
    """Raise a DataError for values that a compiled step cannot use."""
    data._check_values(allow_nan)
