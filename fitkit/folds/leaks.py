"""Noticing that a fold's model has learned from the rows that it is to be scored on."""

import numpy as np

from fitkit.base.warner import Warner
from fitkit.data.dataset import Dataset
from fitkit.data.row_keys import row_keys
from fitkit.data.series.dataset import SeriesDataset
from fitkit.data.stream import Data
from fitkit.folds.splitting import Splittable, as_the_model_takes
from fitkit.loop.trained_weights import Training
from fitkit.runtime.parts import ModelParts

_FLATTERS = "so the scores will be better than on new rows"


def warn_of_validation_rows(
    parts: ModelParts, fold: int, trained_on: Data, train: Splittable, valid: Splittable, all_rows: int
) -> None:
    """Warn if a trainer's data holds most of its fold's validation rows, or is as long as the whole data.

    Rows of which the fold's own training rows have a duplicate prove nothing, and do not count.
    """
    if not isinstance(trained_on, Dataset) or not parts.warner.is_due("fold_leak", "rows"):
        return
    trained = row_keys(trained_on)
    held_out = row_keys(as_the_model_takes(parts.preparation, valid))
    if not np.isin(held_out, trained).any() and len(trained_on) != all_rows:
        return
    allowed = row_keys(as_the_model_takes(parts.preparation, train))
    telling = held_out[~np.isin(held_out, allowed)]
    leaked = int(np.isin(telling, trained).sum())
    if 2 * leaked > len(telling):
        finding = f"trains on {leaked:,} of its {len(valid):,} validation rows"
    elif len(trained_on) == all_rows and not np.isin(trained, allowed).any():
        finding = f"trains on {all_rows:,} rows, as many as the whole data has"
    else:
        return
    parts.warner.warn(
        "fold_leak",
        f"Fold {fold} {finding}, {_FLATTERS}. Give the Trainer the function's first argument, `train`, as its "
        "training data.",
        subject="rows",
    )


def are_too_many_rows(learned_from: int, data: Splittable, train_rows: int, trained_on: Data) -> bool:
    """Return whether a preparation that has learned from so many rows has had those of other folds, too."""
    if isinstance(data, SeriesDataset):  # It may have been given the windows, or the steps of the series itself.
        steps = data.index.max() + data.spec.window + data.spec.horizon
        return learned_from == len(data) or steps <= learned_from < steps + data.spec.stride
    is_oversampled = isinstance(trained_on, Dataset) and len(trained_on) == learned_from != len(data)
    return train_rows < learned_from <= len(data) and not is_oversampled


def warn_of_preparation(parts: ModelParts, finding: str) -> None:
    """Warn of a `Table` or a `Standardize` that has not learned from its own fold's training rows."""
    kind = type(parts.preparation).__name__
    parts.warner.warn(
        "fold_leak",
        f"{finding}. It has then learned from validation rows, {_FLATTERS}. Build it inside the function, from the "
        f"fold's own rows: fk.{kind}(train, ...).",
        subject="preparation",
    )


def warn_of_weights(warner: Warner, finding: str) -> None:
    """Warn of weights that have been trained on a fold's validation rows."""
    warner.warn(
        "fold_leak",
        f"{finding}. The weights have then learned from validation rows, {_FLATTERS}. Build and compile a new "
        "module inside the function. Folds may share a part that is frozen and was trained on other data.",
        subject="weights",
    )


def has_seen(training: Training, train: Splittable, valid: Splittable) -> bool:
    """Return whether an earlier fit was mostly on rows of this data, with some of the validation rows among them."""
    in_train, in_valid = (
        np.isin(training.row_keys, row_keys(as_the_model_takes(training.preparation, rows))) for rows in (train, valid)
    )
    return bool((in_valid & ~in_train).any() and (in_train | in_valid).mean() > 0.5)
