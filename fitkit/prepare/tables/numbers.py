"""Columns of numbers, which include booleans and durations."""

import numbers
from dataclasses import dataclass, field
from datetime import time, timedelta
from typing import ClassVar, Self

import numpy as np

from fitkit.base.warner import Warner
from fitkit.data.frames import why_not_numbers
from fitkit.prepare.tables.cells import Cell, Cells, is_gap
from fitkit.prepare.tables.number_text import NumberStyle, read_number
from fitkit.prepare.tables.scaling import center_and_scale, quantiles_of, scaled

# A few new gaps are to be expected in any new rows. More than this share points to a fault, such as a failed join.
_USUAL_SHARE_OF_NEW_GAPS = 0.1


@dataclass(frozen=True)
class NumberColumn:
    """Gives the scaled number, with the median for a gap, and then a flag of 1 for a gap if training had any."""

    kind: ClassVar[str] = "number"

    name: str
    center: float
    scale: float
    has_flag: bool
    decimal: str | None
    unit: str
    quantiles: list[float] = field(default_factory=list)

    @classmethod
    def learn(cls, name: str, values: np.ndarray, style: NumberStyle) -> Self:
        """Return the column for these training values, of which at least one is not NaN."""
        gaps = np.isnan(values)
        has_gaps = bool(gaps.any())
        known = values[~gaps] if has_gaps else values
        return cls(name, *center_and_scale(known), has_gaps, *style, quantiles_of(known))

    @property
    def width(self) -> int:
        """The number of floats that the column gives."""
        return 1 + self.has_flag

    @property
    def continuous(self) -> int:
        """How many of the first of those floats are quantities, and not flags."""
        return 1

    def write(self, cells: Cells, out: np.ndarray, warner: Warner) -> None:
        """Write the rows' floats into `out`, which is (rows, width) and holds zeros."""
        values = read_numbers(cells, NumberStyle(self.decimal, self.unit))
        out[:, 0] = scaled(values, self.center, self.scale)
        flag_gaps(cells, np.isnan(values), out if self.has_flag else None, warner)


def flag_gaps(cells: Cells, gaps: np.ndarray, out: np.ndarray | None, warner: Warner) -> None:
    """Mark the gaps in the last column of `out`. None means that training had no gaps, so that there is no flag."""
    if out is not None:
        out[:, -1] = gaps
    elif gaps.mean() > _USUAL_SHARE_OF_NEW_GAPS:
        message = (
            f"{cells.source} has no value in the column {cells.name!r} in {gaps.sum():,} of {len(gaps):,} rows, but "
            "every training row had one. A typical value stands in, so these predictions are less exact."
        )
        warner.warn("new_missing_values", message, subject=cells.name)


def as_number(value: Cell) -> float | None:
    """Return a number, a boolean, or the seconds of a duration or a time of day. Any other value gives None."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return value.hour * 3600.0 + value.minute * 60 + value.second
    return float(value) if isinstance(value, numbers.Real) else None


def read_numbers(cells: Cells, style: NumberStyle) -> np.ndarray:
    """Return a column as float64, with NaN for a gap, or raise a DataError for a value that is no finite number."""
    if cells.is_time:
        cells.refuse(~cells.gaps(), "but the column held numbers in training. Convert it in the same way.")

    def read(value: Cell) -> float | None:
        return read_number(value, style) if isinstance(value, str) else as_number(value)

    def problem(value: Cell) -> str:
        if style != NumberStyle():
            mark = f"the decimal mark {style.decimal or '.'!r}"
            written = f"{mark} and the unit {style.unit!r}" if style.unit else mark
            return f"but the column's numbers are written with {written}. Write them all alike."
        return f"but the column holds numbers. {why_no_number(cells, value)}"

    values = cells.floats(read, problem)
    infinite = np.isinf(values)
    if infinite.any():
        cells.refuse(infinite, "but a number must be finite. Replace it by a missing value.")
    return values


def why_no_number(cells: Cells, value: Cell) -> str:
    """Return the likely cause of a value that is no number in a column of numbers, with its fix."""
    distinct = cells.distinct or []
    if isinstance(value, str) and value.strip() == cells.name.strip():
        return "The header seems to be repeated there, as in files that were joined: drop that row."
    # The rest count as numbers, so that the cause is that of this value.
    stand_ins = np.array([own if own is value else None if is_gap(own) else 0 for own in distinct], object)
    _, cause = why_not_numbers(stand_ins[cells.array].tolist())
    is_unknown = cause.startswith(("Encode categories", "These are numbers"))
    return "Correct it, or replace it by a missing value." if is_unknown else cause
