"""Scoring a fitted trainer on the validation rows of its fold."""

from dataclasses import dataclass

import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.analysis.predictions import data_of
from fitkit.base.trees import PyTree
from fitkit.data.dataset import Dataset
from fitkit.data.frames import column_names, column_values
from fitkit.data.row_keys import row_keys
from fitkit.data.source_dataset import SourceDataset
from fitkit.errors import DataError
from fitkit.folds.splitting import Splittable, as_the_model_takes, index_of
from fitkit.model import parts_of
from fitkit.prepare.tables.table import Table
from fitkit.records.results import Scores
from fitkit.runtime.parts import ModelParts
from fitkit.trainer import Trainer, unobserved_scores

# A trainer with a smaller share of its rows from the fold's training rows has been given changed ones.
_LEAST_SHARE_UNCHANGED = 0.1


@dataclass(frozen=True)
class ScoredFold:
    """One fold's trainer, with its scores and predictions on the validation rows.

    A model that was compiled with `objective=` or `phases=` has no predictions.
    """

    trainer: Trainer
    scores: Scores
    predictions: PredictionData | None


def checked_trainer(returned: object, fold: int) -> Trainer:
    """Return what the user's function returned, or raise if it is not a fitted trainer."""
    if not isinstance(returned, Trainer):
        found = "None" if returned is None else f"a {type(returned).__name__}"
        raise TypeError(
            f"The function returned {found} for fold {fold}, but it must return the fitted fk.Trainer. End it with "
            "`trainer.fit(...)` and then `return trainer`."
        )
    if not returned.state.step:
        raise ValueError(
            f"The Trainer of fold {fold} has not been fitted, so its scores would be those of the initial weights. "
            "Call trainer.fit(...) before you return it."
        )
    return returned


def score(trainer: Trainer, fold: int, train: Splittable, valid: Splittable) -> ScoredFold:
    """Score the model as the function left it. No callback hears of this, and the run's logs stay as they are."""
    parts = parts_of(trainer.model)
    rows = _rows_to_score(trainer, fold, train, valid)
    scores = unobserved_scores(trainer, rows)
    if not parts.objective.heads:
        return ScoredFold(trainer, scores, None)
    return ScoredFold(trainer, scores, data_of(trainer.get_preds(rows)))


def _rows_to_score(trainer: Trainer, fold: int, train: Splittable, valid: Splittable) -> Splittable:
    """Return the fold's validation rows in the form that the trainer's model takes.

    The trainer's own validation set may be those rows, as they are or changed by the function. But it may also be a
    part of the training rows, which the function has set aside for early stopping.
    """
    parts = parts_of(trainer.model)
    sets = trainer.valid_data.values() if isinstance(trainer.valid_data, dict) else [trainer.valid_data]
    candidates = [own for own in sets if isinstance(own, Dataset) and len(own) == len(valid)]
    given = as_the_model_takes(parts.preparation, valid)
    given_keys = row_keys(given)
    for own in candidates:
        if np.array_equal(row_keys(own), given_keys):
            return own
    for own in candidates:
        if (places := _places_by_index(own, valid)) is not None:
            return own if np.array_equal(places, np.arange(len(own))) else own[places]

    trained = row_keys(trainer.train_data)
    train_keys = row_keys(as_the_model_takes(parts.preparation, train))
    is_unchanged = np.isin(trained, train_keys) | np.isin(trained, given_keys)
    trains_on_given_rows = len(trained) > 0 and is_unchanged.mean() >= _LEAST_SHARE_UNCHANGED
    for own in candidates:
        if len(trained) + len(own) == len(train):  # It was set aside from the training rows.
            continue
        if not trains_on_given_rows or _are_partly_changed(row_keys(own), given_keys, train_keys):
            _warn_if_reordered(parts, fold, own, valid)
            return own
    if trains_on_given_rows:
        return valid
    if given is None and parts.preparation is None:
        raise DataError(
            f"Fold {fold} cannot be scored: its model has no fk.Table to read the frame, and its Trainer has no "
            f"validation set of the fold's {len(valid):,} rows. Convert `valid` as you do `train`, and give the "
            "Trainer both."
        )
    if len(trained):
        parts.warner.warn(
            "fold_leak",
            f"Fold {fold} has trained on other rows than it was given, or on changed ones, but its Trainer has no "
            f"validation set of the fold's {len(valid):,} rows. They are scored as they are. If the function changes "
            "`train`, change `valid` in the same way, and give the Trainer both.",
            subject="changed rows",
        )
    return valid


def _places_by_index(own: Dataset, valid: Splittable) -> np.ndarray | None:
    """Return the place in `own` of each validation row, or None unless their index shows them to be the same rows."""
    labels = own.index.tolist()
    places = {label: place for place, label in enumerate(labels)}
    wanted = index_of(valid).tolist()
    if labels == list(range(len(own))) or len(places) < len(own) or places.keys() != set(wanted):
        return None
    return np.array([places[label] for label in wanted])


def _are_partly_changed(keys: np.ndarray, valid_keys: np.ndarray, train_keys: np.ndarray) -> bool:
    """Return whether rows are the validation rows with some of them changed, as by filling gaps or clipping."""
    if len(keys) != len(valid_keys) or np.isin(valid_keys, keys).all():
        return False
    telling = valid_keys[~np.isin(valid_keys, train_keys)]
    are_most_in_place = (keys == valid_keys).mean() > 0.5
    return bool(are_most_in_place or np.isin(telling, keys).sum() > _LEAST_SHARE_UNCHANGED * len(telling))


def _warn_if_reordered(parts: ModelParts, fold: int, own: Dataset, valid: Splittable) -> None:
    """Warn if the trainer's validation set has the targets of the fold's rows, but in another order."""
    found = own.y if not isinstance(own, SourceDataset) else None
    expected = _targets_of(parts, valid)
    if not isinstance(found, np.ndarray) or not isinstance(expected, np.ndarray) or found.size != expected.size:
        return
    common_type = np.float32 if found.dtype.kind in "biuf" and expected.dtype.kind in "biuf" else str
    found, expected = (array.ravel().astype(common_type) for array in (found, expected))
    if np.array_equal(np.sort(found), np.sort(expected)) and not np.array_equal(found, expected):
        parts.warner.warn(
            "fold_leak",
            f"The validation set of fold {fold} has the fold's targets in another order, as after a sort or a join. "
            "The scores are right, but folds.predictions will have each prediction in the place of another row. Keep "
            "the order of `valid`, or its pandas index.",
            subject="reordered rows",
        )


def _targets_of(parts: ModelParts, rows: Splittable) -> PyTree:
    """Return the targets of raw rows, or None if they are not in memory or no column is known to hold them."""
    if isinstance(rows, Dataset):
        return None if isinstance(rows, SourceDataset) else rows.y
    names = column_names(rows) or ()
    target = parts.preparation.target if isinstance(parts.preparation, Table) else None
    return np.asarray(column_values(rows, names.index(target))) if target in names else None
