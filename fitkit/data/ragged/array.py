"""An array whose rows differ in length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fitkit.base.trees import Leaf, PyTree, named_arrays


class Ragged:
    """Rows of different lengths, which read like a list of arrays. It takes only the memory of their values.

    Attributes:
        values: The positions of all rows, one row after the other.
        lengths: The number of positions in each row.

    >>> rows = Ragged(np.arange(5), np.array([2, 3]))
    >>> rows[1].tolist(), rows[::-1].tolist()
    ([2, 3, 4], [[2, 3, 4], [0, 1]])
    """

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self.values = values
        self.lengths = np.asarray(lengths, np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths

    @classmethod
    def of(cls, array: "np.ndarray | Ragged") -> "Ragged":
        """Return the rows of an array, whose second axis holds the positions."""
        if isinstance(array, Ragged):
            return array
        return cls(np.reshape(array, (-1, *array.shape[2:])), np.full(len(array), array.shape[1]))

    @classmethod
    def from_padded(cls, padded: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """Return the first `lengths` positions of each row."""
        return cls(padded[np.arange(padded.shape[1]) < lengths[:, None]], lengths)

    @classmethod
    def joined_rows(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        """Return these single rows. An empty one has no say in the type, since NumPy takes `[]` for floats."""
        filled = [row for row in rows if len(row)] or rows
        return cls(np.concatenate(filled), np.array([len(row) for row in rows]))

    @classmethod
    def joined(cls, parts: Sequence["np.ndarray | Ragged"]) -> "Ragged":
        """Return the rows of all parts, in order."""
        rows = [cls.of(part) for part in parts]
        return cls(np.concatenate([part.values for part in rows]), np.concatenate([part.lengths for part in rows]))

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape, with None for the axis of the positions."""
        return (len(self), None, *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def size(self) -> int:
        return self.values.size

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        for start, length in zip(self._starts.tolist(), self.lengths.tolist(), strict=True):
            yield self.values[start : start + length]

    def __getitem__(self, rows: Any) -> Any:
        """Return one row as an array, or a copy of those that a slice, a list of numbers or a mask chooses."""
        if isinstance(rows, tuple):
            raise IndexError("The rows differ in length, so only rows can be chosen. Index one row, as in rows[0][-1].")
        starts = self._starts[rows]
        lengths = self.lengths[rows]
        if lengths.ndim == 0:
            return self.values[starts : starts + lengths]
        new_starts = np.cumsum(lengths) - lengths
        places = np.repeat(starts - new_starts, lengths) + np.arange(lengths.sum())
        return Ragged(self.values[places], lengths)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        """Return an array of objects, each of which is a row."""
        return np.fromiter(self, object, len(self))

    def __repr__(self) -> str:
        span = f" of {self.lengths.min()} to {self.lengths.max()} positions" if len(self) else ""
        return f"Ragged({self.dtype}{list(self.shape)}{span})"

    def tolist(self) -> list[Any]:
        """Return the rows as Python lists."""
        return [row.tolist() for row in self]

    def padded(self, width: int, dtype: np.dtype | None = None, fill: float = 0) -> np.ndarray:
        """Return one array in which each row is filled up to `width` positions."""
        padded = np.full((len(self), width, *self.values.shape[1:]), fill, dtype or self.dtype)
        padded[np.arange(width) < self.lengths[:, None]] = self.values
        return padded

    def locate(self, place: int) -> tuple[int, int]:
        """Return the row of an entry of `values`, and its position in that row."""
        row = int(np.searchsorted(self._starts, place, side="right")) - 1
        return row, int(place - self._starts[row])


def values_of(array: Leaf) -> Leaf:
    """Return the positions of ragged rows as one array. Anything else is returned as it is."""
    return array.values if isinstance(array, Ragged) else array


def map_values(function: Callable[[np.ndarray], np.ndarray], array: Leaf) -> Leaf:
    """Apply a function that treats each position alike to an array, which may be ragged."""
    return Ragged(function(array.values), array.lengths) if isinstance(array, Ragged) else function(array)


def copy_of(array: Leaf) -> Leaf:
    """Return a copy in memory of an array, which may be ragged."""
    return map_values(np.array, array)


def has_ragged(x: PyTree, y: PyTree = None) -> bool:
    """Return whether any of these inputs and targets has rows of different lengths."""
    return any(isinstance(leaf, Ragged) for leaf in named_arrays(x, y).values())
