"""The values of one raw column, in a form that does not depend on the library that they came from."""

import itertools
import numbers
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from fitkit.base.text import shortened
from fitkit.errors import DataError

# One value of a column: a number, text, a date or anything else. None is a missing value.
Cell: TypeAlias = Any

# What files and spreadsheets write for a missing value, in lower case.
MISSING_MARKS = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none"})
# These mark one too among numbers or dates. Among categories, each is a category of its own.
_OTHER_GAP_MARKS = frozenset({"-", "--", "\u2013", "\u2014", "?", ".", "\\n", "missing", "#div/0!", "#value!", "#ref!"})


@dataclass(frozen=True)
class Cells:
    """One column. It is either an array, or its distinct values with a code for each row.

    Text is always held the second way, so that each spelling is read once, however many rows have it.

    Attributes:
        name: The column's name.
        source: What messages call the data, such as "train".
        array: The number in each row, with NaN for a gap. With `distinct`, the position of each row's value there.
        distinct: The distinct values, or None if `array` holds the values themselves.
        is_time: Whether the numbers are seconds since 1970.
        has_zone: Whether those times have a time zone.
        is_categorical: Whether the column has its library's categorical type.
        is_quantity: Whether it is a target that is known to be a quantity, however few values it has.
    """

    name: str
    source: str
    array: np.ndarray
    distinct: list[Cell] | None = None
    is_time: bool = False
    has_zone: bool = False
    is_categorical: bool = False
    is_quantity: bool = False

    @classmethod
    def of_values(cls, name: str, source: str, values: Sequence[Cell], *, is_categorical: bool = False) -> Self:
        """Return the column of a list of Python values."""
        positions: dict[Cell, int] = defaultdict(itertools.count().__next__)
        try:
            codes = np.fromiter(map(positions.__getitem__, values), np.int32, len(values))
        except TypeError:
            raise DataError(
                f"{source} has several values in a cell of the column {name!r}, but a cell must hold one number, text "
                f"or date. Spread them over columns of their own, or pass ignore=[{name!r}] to fk.Table."
            ) from None
        return cls(name, source, codes, [_plain(value) for value in positions], is_categorical=is_categorical)

    def __len__(self) -> int:
        return len(self.array)

    def coded(self) -> tuple[list[Cell], np.ndarray]:
        """Return the distinct values, and for each row the position of its value among them."""
        if self.distinct is not None:
            return self.distinct, self.array
        distinct, codes = np.unique(self.array, return_inverse=True)
        if self.is_time:
            distinct = distinct.astype("datetime64[s]")
        return [_plain(value) for value in distinct.tolist()], codes

    def floats(self, read: Callable[[Cell], float | None], problem: Callable[[Cell], str]) -> np.ndarray:
        """Return each row as a float64, with NaN for a gap.

        Args:
            read: Gives the float of a distinct value, or None if it has none. It does not see the gaps.
            problem: Gives the end of the error for a value that has none.
        """
        if self.distinct is None:
            return self.array.astype(np.float64, copy=False)
        floats = np.full(len(self.distinct), np.nan)
        for position, value in enumerate(self.distinct):
            if is_gap(value):
                continue
            number = read(value)
            if number is None:
                self.refuse(self.array == position, problem(value))
            floats[position] = number
        return floats[self.array]

    def gaps(self) -> np.ndarray:
        """Return whether each row is empty: it has no value, or only spaces."""
        if self.distinct is None:
            return np.isnan(self.array)
        is_empty = [value is None or (isinstance(value, str) and not value.strip()) for value in self.distinct]
        return np.array(is_empty)[self.array]

    def value_at(self, row: int) -> Cell:
        """Return the value in a row."""
        if self.is_time:
            return np.datetime64(int(self.array[row]), "s").item()
        return self.array[row].item() if self.distinct is None else self.distinct[self.array[row]]

    def refuse(self, is_bad: np.ndarray, problem: str) -> NoReturn:
        """Raise a DataError that names the first of the bad rows and its value, and ends with `problem`."""
        row = int(is_bad.argmax())
        raise DataError(f"{self.source} has {shown(self.value_at(row))} at row {row}, column {self.name!r}, {problem}")


def _plain(value: Cell) -> Cell:
    """Return a value as Python's own type, and any library's missing value as None."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, np.generic):
        value = value.item()
    if type(value).__name__ == "Period":  # A month or a quarter of pandas counts as its first moment.
        return value.start_time
    if isinstance(value, Decimal):
        value = float(value)
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, numbers.Real) and value != value):
        return None
    return value


def is_gap(value: Cell) -> bool:
    """Return whether a value stands for a missing number or date."""
    if not isinstance(value, str):
        return value is None
    mark = value.strip().lower()
    return mark in MISSING_MARKS or mark in _OTHER_GAP_MARKS


def shown(value: Cell) -> str:
    """Return a value as a message shows it."""
    return shortened(repr(value) if isinstance(value, str) else value, 60)
