"""Scoring a fitted trainer on the validation rows of its fold."""

from dataclasses import dataclass

import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.analysis.predictions import data_of
from fitkit.data.dataset import Dataset
from fitkit.data.row_keys import row_keys
from fitkit.errors import DataError
from fitkit.folds.splitting import Splittable, as_the_model_takes
from fitkit.model import parts_of
from fitkit.records.results import Scores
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

    trained = row_keys(trainer.train_data)
    is_unchanged = np.isin(trained, row_keys(as_the_model_takes(parts.preparation, train)))
    is_unchanged |= np.isin(trained, given_keys)
    if len(trained) and is_unchanged.mean() >= _LEAST_SHARE_UNCHANGED:
        return valid
    for own in candidates:
        if len(trained) + len(own) != len(train):
            return own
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
