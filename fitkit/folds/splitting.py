"""The rows of each fold: at random, by strata, in whole groups, or forward in time."""

from typing import NamedTuple, TypeAlias

import numpy as np

from fitkit.base.arguments import nearest_first
from fitkit.base.text import counted
from fitkit.base.warner import WARNING_NAMES, Warner
from fitkit.data.arrays import ArrayLike
from fitkit.data.dataset import Dataset, columns_of, require_equal_rows, with_classes_settled
from fitkit.data.frames import (
    Frame,
    RowLabels,
    column_names,
    column_values,
    is_arrow,
    is_frame,
    pandas_index,
)
from fitkit.data.groups import group_of_each_row, numbered_labels
from fitkit.data.series.dataset import SeriesDataset
from fitkit.data.splitting import as_slice_if_unbroken, class_of_each_row
from fitkit.errors import DataError
from fitkit.prepare.base import Preparation, prepare

Splittable: TypeAlias = Dataset | Frame


class Split(NamedTuple):
    """The positions in the data of one fold's training and validation rows, in the data's order."""

    train: np.ndarray
    valid: np.ndarray


def checked_data(data: object) -> Splittable:
    """Return the `data` argument of `cross_validate` as a dataset or a frame."""
    if is_frame(data):
        return data
    if isinstance(data, tuple) and len(data) == 2:
        data = Dataset(*data)
    if not isinstance(data, Dataset):
        raise DataError(
            f"data is a {type(data).__name__}, but folds need rows that can be chosen by number. Pass an fk.Dataset, a "
            "pair (x, y), a pandas or Polars frame, or an Arrow table. For rows on disk, use fk.Dataset.from_source."
        )
    require_equal_rows(data, "Sets of different sizes cannot be split into folds together.")
    return with_classes_settled(data)


def index_of(data: Splittable) -> RowLabels:
    """Return what identifies each row: a dataset's index, a pandas index, or else the positions."""
    index = data.index if isinstance(data, Dataset) else pandas_index(data)
    return np.arange(len(data)) if index is None else index


def take(data: Splittable, rows: np.ndarray) -> Splittable:
    """Return some rows, as the same kind of object. A function that edits them leaves the other folds' alone."""
    if isinstance(data, SeriesDataset):  # Its windows are read-only views, which a slice does not copy.
        return data[as_slice_if_unbroken(np.isin(np.arange(len(data)), rows))]
    if isinstance(data, Dataset) or not (is_arrow(data) or pandas_index(data) is not None):
        return data[rows]
    return data.take(rows)


def strata_of(data: Splittable, stratify: bool | str | ArrayLike) -> np.ndarray | None:
    """Return each row's stratum as a number from 0, or None for `stratify=False`."""
    if isinstance(stratify, bool | np.bool_):
        return class_of_each_row(data.y) if stratify else None
    labels = _values_of(data, "stratify", stratify)
    strata, distinct = numbered_labels("stratify", labels, index_of(data))
    if fraction := next((label for label in distinct if isinstance(label, float) and not label.is_integer()), None):
        raise DataError(
            f"stratify needs class labels, but it has values such as {fraction:.6g}. Leave it out; or to balance a "
            "quantity, pass its bins, as in stratify=pandas.qcut(values, 10, labels=False)."
        )
    return strata


def groups_of(data: Splittable, groups: str | ArrayLike | None) -> np.ndarray | None:
    """Return each row's group as a number from 0, or None if there are no groups."""
    return None if groups is None else group_of_each_row(_values_of(data, "groups", groups), index_of(data))


def _values_of(data: Splittable, argument: str, given: str | ArrayLike) -> ArrayLike:
    """Return the column that an argument names, or else the argument itself."""
    if not isinstance(given, str):
        return given
    is_dataset = isinstance(data, Dataset)
    names = (columns_of(data).get("x") if is_dataset else column_names(data)) or ()
    if given not in names:
        known = f"The columns are {nearest_first(given, names)}." if names else "Pass a label for each row instead."
        raise DataError(f"{argument} is {given!r}, but the data has no column of that name. {known}")
    return data.x[..., names.index(given)] if is_dataset else column_values(data, names.index(given))


def random_splits(
    rows: int, folds: int, strata: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> list[Split]:
    """Return folds in which each row is validated once, with each stratum's share and whole groups if given."""
    count, noun = (rows, "row") if groups is None else (int(groups.max()) + 1, "group")
    if count < folds:
        raise DataError(f"folds is {folds}, but the data has only {counted(count, noun)}. Each fold needs its own.")
    shuffled = np.random.default_rng(seed).permutation(count)
    strata = np.zeros(rows, int) if strata is None else strata
    if groups is None:
        fold_of_row = np.empty(rows, int)
        fold_of_row[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(rows) % folds
    else:
        fold_of_row = _fold_of_each_group(groups, shuffled, strata, folds)[groups]
    return [Split(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in range(folds)]


def _fold_of_each_group(groups: np.ndarray, shuffled: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Give each group in turn to the fold that has the least of its strata. The large groups go first."""
    stratum_sizes = np.bincount(strata)
    pairs, counts = np.unique(groups * len(stratum_sizes) + strata, return_counts=True)
    pair_groups, pair_strata = np.divmod(pairs, len(stratum_sizes))
    bounds = np.searchsorted(pair_groups, np.arange(len(shuffled) + 1))
    shares = counts / stratum_sizes[pair_strata]

    sizes = np.bincount(groups)
    size_class = np.log2(sizes).astype(int)  # Among groups of about one size, the seed decides the order.
    held = np.zeros((folds, len(stratum_sizes)))
    fold_sizes = np.zeros(folds, int)
    fold_of_group = np.empty(len(shuffled), int)
    for group in shuffled[np.argsort(-size_class[shuffled], kind="stable")]:
        own = slice(bounds[group], bounds[group + 1])
        crowding = held[:, pair_strata[own]] @ shares[own]
        fold = np.lexsort((fold_sizes, crowding))[0]
        held[fold, pair_strata[own]] += shares[own]
        fold_sizes[fold] += sizes[group]
        fold_of_group[group] = fold
    return fold_of_group


def forward_splits(windows: SeriesDataset, folds: int) -> list[Split]:
    """Return folds that each validate on one stretch of time, and train on what lies before it, less the gap."""
    size = len(windows) // (folds + 1)
    earliest_first = np.argsort(windows.index, kind="stable")
    splits = []
    for remaining in range(folds, 0, -1):
        start = len(windows) - remaining * size
        valid = np.sort(earliest_first[start : start + size])
        train = windows.earlier_windows(valid) if size else valid
        if not len(train):
            raise DataError(
                f"{counted(len(windows), 'window')} are too few for {folds} folds with a horizon of "
                f"{windows.spec.horizon}: the first fold would have none to train on. Use fewer folds."
            )
        splits.append(Split(train, valid))
    return splits


def as_the_model_takes(preparation: Preparation | None, rows: Splittable) -> Dataset | None:
    """Return a fold's raw rows as a dataset for this model, with no warning, or None if the model cannot take them."""
    try:
        taken = rows if preparation is None else prepare(preparation, rows, "data", Warner(WARNING_NAMES))
    except DataError:
        return None
    return taken if isinstance(taken, Dataset) else None
