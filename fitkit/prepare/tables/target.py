"""The column to predict: a quantity, or classes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from fitkit.base.text import plain_spelling, short_list
from fitkit.base.warner import WARNING_NAMES, Warner
from fitkit.errors import DataError
from fitkit.prepare.tables.categories import key_of, spelling_of
from fitkit.prepare.tables.cells import Cell, Cells
from fitkit.prepare.tables.kinds import number_style
from fitkit.prepare.tables.number_text import NumberStyle
from fitkit.prepare.tables.numbers import read_numbers

# Integers that count up from 0 or 1 with none left out are classes, up to this many.
_MOST_NUMBERED_CLASSES = 30
_LEAST_ROWS_PER_CLASS = 2
_NO_TARGET = "Every row that trains or is scored needs a target: drop the others."


@dataclass(frozen=True)
class Quantity:
    """A numeric target, with the mean and the standard deviation of its training values."""

    kind: ClassVar[str] = "quantity"

    name: str
    center: float
    scale: float
    decimal: str | None
    unit: str

    def read(self, cells: Cells) -> np.ndarray:
        """Return the targets in their own units."""
        values = read_numbers(cells, NumberStyle(self.decimal, self.unit))
        _require_all(cells, np.isnan(values))
        return values


@dataclass(frozen=True)
class Labels:
    """A target of classes. They are sorted, and are all text, all numbers or all booleans."""

    kind: ClassVar[str] = "classes"

    name: str
    classes: list[Cell]

    def read(self, cells: Cells) -> np.ndarray:
        """Return the labels, spelled as in `classes`."""
        return np.array(self.classes)[self.indices(cells)]

    def indices(self, cells: Cells) -> np.ndarray:
        """Return the position of each row's label in `classes`."""
        _require_all(cells, cells.gaps())
        distinct, codes = cells.coded()
        positions = {_label_key(label): position for position, label in enumerate(self.classes)}
        indices = np.array([positions.get(_label_key(label), -1) for label in distinct])[codes]
        if indices.min() < 0:
            fix = "Correct the label, or give the training rows some of this class."
            cells.refuse(indices < 0, f"but the classes of the training rows are {short_list(self.classes)}. {fix}")
        return indices


Target: TypeAlias = Quantity | Labels
TARGET_KINDS: dict[str, type[Target]] = {kind.kind: kind for kind in (Quantity, Labels)}


def _label_key(label: Cell) -> str:
    """Return what all spellings of a label share. Unlike a category, "none" is a label like any other."""
    spelling = spelling_of(label)
    # As single characters, "a" and "A" are different classes.
    if len(spelling.strip()) == 1:
        return spelling.strip()
    return key_of(spelling) or plain_spelling(spelling)


def _require_all(cells: Cells, gaps: np.ndarray) -> None:
    if gaps.any():
        raise DataError(
            f"{cells.source} has no value of the target {cells.name!r} in {gaps.sum():,} of {len(gaps):,} rows, first "
            f"at row {gaps.argmax()}. {_NO_TARGET} To predict them, leave the target's column out."
        )


def learn_target(cells: Cells, is_categorical: bool, warner: Warner) -> Target:
    """Return what is learned of the target. `is_categorical` says that the user has declared it to be classes."""
    _require_all(cells, cells.gaps())
    if cells.is_time or any(hasattr(value, "isoformat") for value in cells.distinct or ()):
        cells.refuse(~cells.gaps(), "but the target cannot be a date. Predict the days since some start instead.")

    is_declared = is_categorical or cells.is_categorical
    style = None if is_declared else number_style(cells, warner)
    if style is None and not cells.is_quantity:
        return _learn_labels(cells, is_declared)
    style = style or NumberStyle()
    values = read_numbers(cells, style)
    _require_all(cells, np.isnan(values))
    if not cells.is_quantity and (values.min() == values.max() or _are_class_numbers(cells, values)):
        return _learn_labels(cells, is_declared)
    return Quantity(cells.name, float(values.mean()), float(values.std()) or 1.0, *style)


def with_labels_of_all(target: Target, own: Cells, whole: Cells, is_categorical: bool) -> Target:
    """Return the target of a fold's rows with the classes of the whole column, so that all folds have the same outputs.

    The target stays as it is if the user has changed the column, or if the whole column is a quantity.
    """
    is_changed = own.array.dtype.kind != whole.array.dtype.kind
    if isinstance(target, Quantity) and is_changed:
        return target
    with suppress(DataError):
        learned = learn_target(whole, is_categorical or own.is_categorical, Warner(WARNING_NAMES))
        if isinstance(learned, Labels):
            is_lacking = ~np.isin(learned.indices(whole), learned.indices(own))
            # If the other rows cannot hold all those of the lacking classes, the user has merged or dropped them.
            return learned if is_lacking.sum() <= max(0, len(whole) - len(own)) else target
    return target


def _are_class_numbers(cells: Cells, values: np.ndarray) -> bool:
    """Return whether numbers are two whole ones, or are integers that count up from 0 or 1."""
    low, high = values.min(), values.max()
    if ((values == low) | (values == high)).all():
        return bool(low.is_integer() and high.is_integer())
    is_float = cells.array.dtype.kind == "f" or any(isinstance(value, float) for value in cells.distinct or ())
    if is_float or low not in (0, 1) or high - low >= min(_MOST_NUMBERED_CLASSES, len(values) / _LEAST_ROWS_PER_CLASS):
        return False
    return np.array_equal(np.unique(values), np.arange(low, high + 1))


def _learn_labels(cells: Cells, is_declared: bool) -> Labels:
    distinct, codes = cells.coded()
    if all(isinstance(label, int | float) for label in distinct):
        distinct = [int(label) if isinstance(label, float) and label.is_integer() else label for label in distinct]
    else:
        distinct = [spelling_of(label).strip() for label in distinct]
    # Each class takes its most frequent spelling.
    spellings: dict[str, Cell] = {}
    for _, label in sorted(zip((-np.bincount(codes)).tolist(), distinct, strict=True)):
        spellings.setdefault(_label_key(label), label)
    classes = [spellings[key] for key in sorted(spellings, key=lambda key: _rank(spellings[key]))]

    if len(classes) == 1:
        raise DataError(
            f"The target {cells.name!r} is {classes[0]!r} in every row of {cells.source}, so there is nothing to "
            "learn. If the rows are sorted by it, shuffle them before you split them."
        )
    if not is_declared and len(classes) > max(_MOST_NUMBERED_CLASSES, len(cells) / _LEAST_ROWS_PER_CLASS):
        raise DataError(
            f"The target {cells.name!r} has {len(classes):,} different texts in {len(cells):,} rows, such as "
            f"{short_list(classes, 3)}, which is too many for classes. If it is a quantity, convert it to numbers. If "
            f"these are classes, pass categorical=[{cells.name!r}]."
        )
    return Labels(cells.name, classes)


def _rank(label: Cell) -> Cell:
    """Return what a label is sorted by, so that the order of the classes does not depend on their case."""
    return (label.casefold(), label) if isinstance(label, str) else label
