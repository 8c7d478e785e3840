"""Rows of inputs, with optional targets and weights."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from fitkit.arguments import flag, number_within, seed_number
from fitkit.data.arrays import as_array, check_values, find_first, row_selection, take_rows
from fitkit.data.frames import check_same_rows, column_names
from fitkit.errors import DataError, ShapeError
from fitkit.markup import card, facts
from fitkit.text import counted, some

_VALUES_IN_A_GLANCE = 1 << 22
_NAN_ADVICE = " If the model or loss handles such values, use fk.Dataset(..., allow_nan=True)."


class Dataset:
    """Arrays of any rank whose first axis is the rows. They are checked here, and not copied.

    `weights` has one number per row, and reaches the loss and the metrics. NaN and infinity in `x` or `y`
    are refused unless `allow_nan` is set.

    >>> train, valid = Dataset(np.zeros((10, 3)), np.arange(10)).split(0.2, shuffle=False)
    >>> len(train), valid.y.tolist()
    (8, [8, 9])
    """

    def __init__(self, x: Any, y: Any = None, *, weights: Any = None, allow_nan: bool = False) -> None:
        allow_nan = flag("allow_nan", allow_nan)
        self._x = as_array("x", x)
        self._y = None if y is None else as_array("y", y, allow_text=True)
        self._weights = None if weights is None else _as_weights(weights)
        for name, array in (("y", self._y), ("weights", self._weights)):
            if array is not None and len(array) != len(self._x):
                raise ShapeError(
                    f"x has {len(self._x)} rows but {name} has {len(array)} (shapes {self._x.shape} and "
                    f"{array.shape}). They need the same length, with the rows on the first axis."
                )
        self._columns = column_names(x)
        check_same_rows(x, "y", y)
        check_same_rows(x, "weights", weights)
        for name, array in (("x", self._x), ("y", self._y)):
            if array is not None:
                check_values(name, array, allow_nan=allow_nan, nan_advice=_NAN_ADVICE)

    @property
    def x(self) -> np.ndarray:
        return self._x

    @property
    def y(self) -> np.ndarray | None:
        return self._y

    @property
    def weights(self) -> np.ndarray | None:
        return self._weights

    def __len__(self) -> int:
        return len(self._x)

    def __getitem__(self, indices: Any) -> "Dataset":
        """Select rows by a number, a slice, a list of numbers or a mask."""
        indices = row_selection(indices, len(self))
        subset = copy.copy(self)
        subset._x = self._x[indices] if isinstance(indices, slice) else take_rows(self._x, indices, self._x.dtype)
        subset._y = None if self._y is None else self._y[indices]
        subset._weights = None if self._weights is None else self._weights[indices]
        if len(subset) == 0:
            raise DataError(f"The selection holds no rows of the {len(self)}. A Dataset needs at least one.")
        return subset

    def __repr__(self) -> str:
        arrays = {"x": self._x, "y": self._y, "weights": self._weights}
        held = (f"{name}={a.dtype}{list(a.shape)}" for name, a in arrays.items() if a is not None)
        return f"Dataset({', '.join(held)})"

    def _repr_html_(self) -> str:
        arrays = {"x": self._x, "y": self._y, "weights": self._weights}
        held = {name: _glance(array) for name, array in arrays.items() if array is not None}
        return card(
            "Dataset", counted(len(self), "row"), facts({**held, "columns": self._columns and some(self._columns)})
        )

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
        chosen = _stratified_tail(order, self._class_numbers(), held_out) if stratify else order[-held_out:]
        is_valid = np.zeros(len(self), bool)
        is_valid[chosen] = True
        return self[~is_valid], self[is_valid]

    def _class_numbers(self) -> np.ndarray:
        y = self._y
        if y is None or (y.dtype.kind == "f" and find_first(y, lambda v: v != np.round(v))):
            found = "there are no targets" if y is None else "the targets are not whole numbers"
            raise DataError(f"stratify=True needs class labels, but {found}. Split without it.")
        return np.unique(y, axis=0 if y.ndim > 1 else None, return_inverse=True)[1].ravel()


def _glance(array: np.ndarray) -> str:
    """The type, the shape, and the range or the labels of the first rows."""
    sample = array[: max(1, _VALUES_IN_A_GLANCE * len(array) // array.size)]
    if array.dtype.kind == "U":
        values = some(np.unique(sample).tolist(), 6)
    else:
        values = " to ".join(f"{pick.reduce(sample, axis=None).item():.4g}" for pick in (np.fmin, np.fmax))
    where = f" in the first {counted(len(sample), 'row')}" if len(sample) < len(array) else ""
    return f"{'text' if array.dtype.kind == 'U' else array.dtype} {array.shape}, {values}{where}"


def _stratified_tail(order: np.ndarray, classes: np.ndarray, total: int) -> np.ndarray:
    sizes = np.bincount(classes)
    shares, remainders = np.divmod(sizes * total, len(classes))
    # The rows still owed go to the largest remainders, but last to a class that would lose its last row.
    priority = np.where(shares + 1 < sizes, remainders, -1)
    shares[np.argsort(-priority, kind="stable")[: total - shares.sum()]] += 1
    by_class = order[np.argsort(classes[order], kind="stable")]
    return by_class[np.arange(len(order)) >= np.repeat(np.cumsum(sizes) - shares, sizes)]


def _as_weights(value: Any) -> np.ndarray:
    weights = as_array("weights", value)
    if weights.size != len(weights):
        raise ShapeError(f"weights has shape {weights.shape}, but it needs one number a row: ({len(weights)},).")
    weights = weights.reshape(-1)
    if found := find_first(weights, lambda w: ~((w >= 0) & (w <= np.float32(1e30)))):
        raise DataError(f"weights has {found[0]} at {found[1]}, but a weight must be from 0 to 1e30.")
    return weights


def as_dataset(name: str, data: Any) -> Dataset:
    """Accept a `Dataset` or a plain `(x, y)` pair."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple) and len(data) == 2:
        return Dataset(*data)
    once = ", which can be read only once, so a second epoch would be empty" if isinstance(data, Iterator) else ""
    raise DataError(
        f"{name} is a {type(data).__name__}{once}. Pass fk.Dataset(x, y) or an (x, y) tuple of whole arrays; "
        "fitkit cuts the batches."
    )


def as_inputs(name: str, data: Any) -> Dataset:
    """Accept what `as_dataset` does, or inputs alone."""
    return as_dataset(name, data) if isinstance(data, Dataset | tuple) else Dataset(data)
