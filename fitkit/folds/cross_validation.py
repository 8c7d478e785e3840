"""`fk.cross_validate`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fitkit.base.arguments import optional_count, seed_number, whole_number
from fitkit.data.arrays import ArrayLike
from fitkit.data.dataset import Dataset
from fitkit.data.series.dataset import SeriesDataset
from fitkit.folds.result import Folds
from fitkit.folds.scoring import ScoredFold, checked_trainer, score
from fitkit.folds.splitting import (
    Split,
    Splittable,
    checked_data,
    forward_splits,
    groups_of,
    random_splits,
    strata_of,
    take,
)
from fitkit.folds.supervision import FoldSupervisor, Shared, target_of_table
from fitkit.folds.workers import run_folds, worker_devices
from fitkit.model import DataLike
from fitkit.trainer import Trainer

# It gets a fold's training rows, its validation rows and its number. The rows are of the kind that the data is.
TrainFunction: TypeAlias = Callable[[Any, Any, int], Trainer]


def cross_validate(
    train: TrainFunction,
    data: DataLike,
    folds: int = 5,
    *,
    stratify: bool | str | ArrayLike = False,
    groups: str | ArrayLike | None = None,
    seed: int = 0,
    workers: int | None = None,
) -> Folds:
    """Train a new model for each fold, and return their scores, their out-of-fold predictions and their ensemble.

    The folds run side by side, with results that are bit-for-bit those of one after another. They have one progress
    display, or none if the trainers have `progress=False`. An error in one fold stops the others, as Ctrl-C does. To
    resume, give each trainer `directory=f"runs/{fold}"` and `if_exists="resume"`.

    The windows of a series are split forward in time: each fold trains on those that come before its own.

    Args:
        train: A function `(train, valid, fold)` that builds a new model, fits it on `train`, and returns the fitted
            `Trainer`. The rows are of the same kind as `data`, and `fold` counts from 0.
        data: A `Dataset`, a pair `(x, y)`, a pandas or Polars frame, or an Arrow table.
        folds: The number of folds.
        stratify: True gives each class of the target the same share in every fold. It may also be the name of a
            column, or a label for each row. For a frame, True means the target of the function's `fk.Table`; to find
            that, the function is called once more, as far as its `Trainer`.
        groups: The name of a column, or a label for each row, such as its patient. Each group stays in one fold.
        seed: Decides which rows go to which fold.
        workers: How many folds run at once. The default fills a CPU's cores, or gives each of several devices a fold.

    >>> import fitkit as fk, numpy as np
    >>> from flax import nnx
    >>> def train(train, valid, fold):
    ...     model = fk.compile(nnx.Linear(1, 1, rngs=nnx.Rngs(fold)), loss="mse", optimizer="sgd", lr=0.5)
    ...     trainer = fk.Trainer(model, train, valid, progress=False)
    ...     trainer.fit(20)
    ...     return trainer
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> folds = fk.cross_validate(train, (x, 3 * x), folds=2)
    >>> folds.scores["loss"].round(3).tolist(), len(folds.predictions)
    ([0.0, 0.0], 64)
    """
    _check_function(train)
    rows = checked_data(data)
    count = whole_number("folds", folds, least=2)
    devices = worker_devices(optional_count("workers", workers), count)
    splits = _splits(train, rows, count, stratify, groups, seed_number(seed))
    shared = Shared(rows, count, is_side_by_side=len(devices) > 1)
    scored: dict[int, ScoredFold] = {}

    def run(fold: int) -> None:
        supervisor = FoldSupervisor(shared, fold, splits[fold])

        def train_and_score() -> ScoredFold:
            trainer = checked_trainer(train(*_parts(rows, splits[fold]), fold), fold)
            supervisor.admit_result(trainer)
            # The function may have edited the rows that it was given, so they are taken again.
            return score(trainer, fold, *_parts(rows, splits[fold]))

        scored[fold] = supervisor.run(train_and_score)
        shared.display.end_fold(fold, scored[fold].scores)

    summary = None
    try:
        run_folds(run, count, devices, shared.stopping)
        result = Folds(rows, splits, [scored[fold] for fold in range(count)])
        summary = result.summary()
    finally:
        shared.display.close(summary)
    return result


def _check_function(train: object) -> None:
    expected = "it must be a function (train, valid, fold) that builds a new model and returns its fitted fk.Trainer"
    if not callable(train):
        raise TypeError(f"train is a {type(train).__name__}, but {expected}.")
    try:
        inspect.signature(train).bind("train", "valid", "fold")
    except TypeError as error:
        raise TypeError(f"train cannot be called with three arguments ({error}), but {expected}.") from None


def _parts(data: Splittable, split: Split) -> tuple[Splittable, Splittable]:
    return take(data, split.train), take(data, split.valid)


def _splits(
    train: TrainFunction,
    data: Splittable,
    folds: int,
    stratify: bool | str | ArrayLike,
    groups: str | ArrayLike | None,
    seed: int,
) -> list[Split]:
    stratify = False if stratify is None else stratify
    is_flag = isinstance(stratify, bool | np.bool_)
    if isinstance(data, SeriesDataset):
        if not is_flag or stratify or groups is not None:
            raise ValueError(
                "The windows of a series are split forward in time, which leaves no choice for stratify or groups. "
                "Leave them out; or to choose windows at random, pass fk.Dataset(data.x, data.y)."
            )
        return forward_splits(data, folds)
    row_groups = groups_of(data, groups)
    if is_flag and stratify and not isinstance(data, Dataset):
        first = random_splits(len(data), folds, None, row_groups, seed)[0]
        stratify = target_of_table(lambda: train(*_parts(data, first), 0), data)
    return random_splits(len(data), folds, strata_of(data, stratify), row_groups, seed)
