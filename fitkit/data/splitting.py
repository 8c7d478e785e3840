"""The classes on each side of a split: keeping their shares, and noticing a side that lacks some."""

import numpy as np

from fitkit.base.text import short_list
from fitkit.base.trees import PyTree, is_tree, named_leaves
from fitkit.data.arrays import find_first, is_text
from fitkit.data.ragged.array import Ragged
from fitkit.errors import DataError, warn

# Whole numbers with more distinct values than this, or with few rows for each, are taken to be a quantity.
_MAX_NUMBERED_CLASSES = 1000
_MIN_ROWS_PER_CLASS = 3
# Fewer rows than this may well have one class by chance.
_MIN_ROWS_TO_EXPECT_A_MIX = 8
_SAMPLED_ROWS = 4096


def stratified_tail(order: np.ndarray, y: PyTree, total: int) -> np.ndarray:
    """Return `total` row numbers: for each class its share, taken from its last rows in `order`."""
    class_indices = _class_of_each_row(y)
    sizes = np.bincount(class_indices)
    shares, remainders = np.divmod(sizes * total, len(class_indices))

    # The rows lost to rounding go to the largest remainders, but last to a class that would lose its last row.
    priority = np.where(shares + 1 < sizes, remainders, -1)
    rows_left = total - shares.sum()
    shares[np.argsort(-priority, kind="stable")[:rows_left]] += 1

    rows_by_class = order[np.argsort(class_indices[order], kind="stable")]
    tail_starts = np.cumsum(sizes) - shares
    is_in_tail = np.arange(len(order)) >= np.repeat(tail_starts, sizes)
    return rows_by_class[is_in_tail]


def _class_of_each_row(y: PyTree) -> np.ndarray:
    """Return the class of each row as a number from 0. If a row has several labels, each combination is a class."""
    if isinstance(y, Ragged):
        raise DataError("stratify=True needs a class for each row, but the targets are sequences. Split without it.")
    if y is None or is_tree(y) or _has_fractions(y):
        found = "there are no targets" if y is None else "the targets are not one array of whole numbers or text"
        raise DataError(f"stratify=True needs class labels, but {found}. Split without it.")
    _, indices = np.unique(np.asarray(y), axis=0 if y.ndim > 1 else None, return_inverse=True)
    return indices.ravel()


def _has_fractions(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and find_first(array, lambda values: values != np.round(values)) is not None


def warn_of_classes_on_one_side(y: PyTree, train_count: int) -> None:
    """Warn if cutting the rows after the first `train_count` leaves a side without the classes of the other."""
    for name, target in named_leaves("y", y).items():
        labels = _one_label_per_row(target)
        if labels is not None and (finding := _lack_of_classes(labels, train_count)):
            warn(
                f"With shuffle=False, {finding} in {name}, so the validation scores will mislead. Pass stratify=True, "
                f"or shuffle. If you mean this, slice the data: data[:{train_count}], data[{train_count}:]."
            )
            return


def _one_label_per_row(target: np.ndarray) -> np.ndarray | None:
    """Return each row's label, or None if a sample shows that the target holds no class labels."""
    if isinstance(target, Ragged) or target.ndim > 2 or target.dtype.kind not in "biufU":
        return None
    sample = np.asarray(target[:: max(1, len(target) // _SAMPLED_ROWS)])
    if target.size > len(target):
        is_one_hot = not is_text(sample) and np.isin(sample, (0, 1)).all() and (sample.sum(1) == 1).all()
        return np.asarray(target).argmax(1) if is_one_hot else None
    if _has_fractions(sample):
        return None
    class_count = len(np.unique(sample))
    is_quantity = class_count > min(_MAX_NUMBERED_CLASSES, len(sample) / _MIN_ROWS_PER_CLASS)
    return None if is_quantity and not is_text(sample) else np.asarray(target).ravel()


def _lack_of_classes(labels: np.ndarray, train_count: int) -> str | None:
    """Return a clause on the side that lacks classes, or None if neither does."""
    starts_a_run = np.append(True, labels[1:] != labels[:-1])
    run_labels = labels[starts_a_run]
    if len(run_labels) == 1:
        return None
    has_long_runs = len(run_labels) * _MIN_ROWS_PER_CLASS <= len(labels)
    is_grouped = has_long_runs and len(np.unique(run_labels)) == len(run_labels)
    for side, rows in (("validation", labels[train_count:]), ("training", labels[:train_count])):
        is_telling = len(rows) >= (2 if is_grouped else _MIN_ROWS_TO_EXPECT_A_MIX)
        if is_telling and (rows == rows[0]).all():
            return f"the {side} set has only one class, {rows[0].item()!r},"
    untrained = run_labels[starts_a_run[:train_count].sum() :]
    if is_grouped and len(untrained):
        return f"the training set lacks the classes [{short_list(untrained.tolist())}]"
    return None
