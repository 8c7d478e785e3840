"""Columns that should probably not be inputs: identifiers, and those that give the target away."""

import re

import numpy as np

from fitkit.base.warner import Warner
from fitkit.prepare.tables.categories import MISSING, CategoryColumn
from fitkit.prepare.tables.kinds import Column
from fitkit.prepare.tables.numbers import NumberColumn
from fitkit.prepare.tables.scaling import sample_rows

_LEAST_ROWS = 20
_SAMPLED_ROWS = 20_000

# In an identifier, at least this share of the rows has a value of its own.
_UNIQUE_SHARE = 0.95
# Row numbers fill their range, even after a split. Measurements that dense would repeat.
_MOST_RANGE_PER_ROW = 3
_LEAST_ROWS_TO_FILL_RANGE = 50
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[\W_])?(id|uid|key|index|idx|rownames|row)|id[\W_].*|unnamed: 0|)|.*[a-z]I[dD]")

# A column gives the target away if it leaves less than this share of the target's variation unexplained.
_UNEXPLAINED_OF_QUANTITY = 0.002
_UNEXPLAINED_OF_QUANTITY_BY_CATEGORIES = 0.005  # Categories are coarser than numbers.
_UNEXPLAINED_OF_CLASSES = 0.02
# By chance, neighbours must be expected to differ in class at least this often, or their agreement shows nothing.
_LEAST_EXPECTED_CHANGES = 15


class Suspects:
    """Examines the columns of a table's training rows, and warns of the suspect ones.

    Args:
        target: The target's name.
        targets: Its value in each row, or the index of its class.
        are_classes: Whether `targets` holds classes.
        warner: Gives the warnings.
    """

    def __init__(self, target: str, targets: np.ndarray, are_classes: bool, warner: Warner) -> None:
        self._target = target
        self._are_classes = are_classes
        self._warner = warner
        # The random order breaks ties between equal values, even if the frame is sorted by its target.
        self._rows = sample_rows(len(targets), _SAMPLED_ROWS)
        self._targets = targets[self._rows] if are_classes else _ranks(targets[self._rows])

    def examine(self, column: Column, values: np.ndarray) -> bool:
        """Warn of a suspect column, whose rows are `values`. Return False if nothing can be learned from it."""
        ignore = f"ignore=[{column.name!r}] to fk.Table"
        if isinstance(column, CategoryColumn) and _has_only_rare_values(column):
            message = (
                f"The column {column.name!r} has another value in nearly every row, such as {column.rare[0][:60]!r}, "
                f"as an identifier or free text has. Nothing can be learned from it, so it is left out: pass {ignore}."
            )
            self._warner.warn("identifier_column", message, subject=column.name)
            return False
        if len(values) < _LEAST_ROWS:
            return True

        if isinstance(column, NumberColumn) and self._numbers_the_rows(column.name, values):
            message = (
                f"The column {column.name!r} has another whole number in every row, as an identifier has. The model "
                f"would learn the order of the rows from it, which says nothing about new ones. Pass {ignore}."
            )
            self._warner.warn("identifier_column", message, subject=column.name)
        elif self._gives_target_away(values[self._rows], isinstance(column, CategoryColumn)):
            message = (
                f"The column {column.name!r} alone gives away the target {self._target!r} almost exactly. If it is "
                f"made from the target, or is only known later, the scores will be too good to be true: pass {ignore}."
            )
            self._warner.warn("target_leak", message, subject=column.name)
        return True

    def _numbers_the_rows(self, name: str, values: np.ndarray) -> bool:
        sample = values[self._rows]
        if (sample != np.floor(sample)).any() or len(np.unique(sample)) < len(sample):
            return False
        if _IDENTIFIER_NAME.fullmatch(name.strip()):
            return True
        return len(values) >= _LEAST_ROWS_TO_FILL_RANGE and bool(np.ptp(values) < _MOST_RANGE_PER_ROW * len(values))

    def _gives_target_away(self, values: np.ndarray, are_categories: bool) -> bool:
        """Return whether rows that are neighbours in the column have nearly the same target, as random pairs do not."""
        order = np.argsort(values, kind="stable")
        values = values[order]
        targets = self._targets[order]
        are_neighbours = np.ones(len(values) - 1, bool)
        if are_categories:
            are_neighbours = (values[1:] == values[:-1]) & (values[1:] > 0)
            if are_neighbours.mean() < 0.5:
                return False
        steps = np.diff(targets)[are_neighbours]

        if self._are_classes:
            shares = np.bincount(targets) / len(targets)
            expected = (1 - np.square(shares).sum()) * len(steps)
            # Along a number, even a perfect order must pass from each class to the next.
            changes = np.count_nonzero(steps) - (0 if are_categories else np.count_nonzero(shares) - 1)
            return bool(expected >= _LEAST_EXPECTED_CHANGES and changes <= _UNEXPLAINED_OF_CLASSES * expected)
        limit = _UNEXPLAINED_OF_QUANTITY_BY_CATEGORIES if are_categories else _UNEXPLAINED_OF_QUANTITY
        if np.square(steps).mean() < limit * 2 * targets.var():
            return True
        # Few rows are far from their neighbours in any case, so their ranks are compared too.
        ranks = _ranks(values)
        if are_categories or not ranks.std() or not targets.std():
            return False
        return bool(1 - np.corrcoef(ranks, targets)[0, 1] ** 2 < _UNEXPLAINED_OF_QUANTITY)


def _has_only_rare_values(column: CategoryColumn) -> bool:
    frequent = sum(count for name, count in zip(column.categories, column.counts, strict=True) if name != MISSING)
    return len(column.rare) > _UNIQUE_SHARE * (len(column.rare) + frequent)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value. Equal values share their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes]
