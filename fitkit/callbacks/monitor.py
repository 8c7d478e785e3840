"""Following one score from epoch to epoch, or from validation to validation."""

import math
from collections.abc import Mapping
from itertools import pairwise

from fitkit.base.arguments import known_name
from fitkit.base.scores import TRAIN, VALID_PREFIX
from fitkit.callbacks.base import Callback
from fitkit.errors import warn
from fitkit.history import epoch_rows, validation_rows
from fitkit.records.events import Run
from fitkit.records.results import Scores

# A score that has improved by this share of its first value was not on a plateau.
_CLEAR_IMPROVEMENT = 0.25


def checked_mode(mode: str | None) -> str | None:
    return None if mode is None else known_name("mode", mode, ("min", "max"))


class ScoreWatcher(Callback):
    """A callback that goes by each epoch's scores, or in a fit that is counted in steps by each validation's."""

    def judge(self, run: Run, scores: Scores) -> None:
        raise NotImplementedError

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.counts_steps:
            self._warn_if_too_late(run)
            self.judge(run, scores)

    def _warn_if_too_late(self, run: Run) -> None:
        """Warn if a stream has turned out to end no epoch, so that the fit's only validation is at its last step."""
        is_only_one = run.step == run.last_step and len(run.history.validations) == 1
        may_be_endless = run.splits[TRAIN].steps is None
        if is_only_one and may_be_endless and not run.settings.get("validate_every_steps"):
            warn(
                f"{type(self).__name__} had nothing to go by until the last step, since the stream ended no epoch. "
                "Give the Trainer validate_every_steps, or the Stream steps_per_epoch."
            )

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if not run.counts_steps:
            self.judge(run, scores)


class Monitor:
    """The key of a score and its direction, checked against a run.

    Args:
        run: The fit whose epochs give the score.
        key: The score's key in the history, such as "val_loss".
        mode: "min" or "max", or None for the direction that the score declares.
    """

    def __init__(self, run: Run, key: str, mode: str | None) -> None:
        if isinstance(key, str) and key.startswith(VALID_PREFIX) and not run.validation_sets:
            raise ValueError(
                f"The monitor {key!r} needs a validation set, and this trainer has none. "
                'Use fk.Trainer(model, train, valid), or monitor="loss".'
            )
        self.key = known_name("monitor", key, run.scores)
        higher_is_better = run.scores[key].higher_is_better if mode is None else mode == "max"
        if higher_is_better is None:
            raise ValueError(
                f"The direction of {key!r} is unknown: is higher better, or lower? "
                "Give the metric a higher_is_better, as in fk.metrics.from_rows(function, higher_is_better=False), or "
                'give the callback a mode, "min" or "max".'
            )
        self._sign = 1 if higher_is_better else -1

    def signed_score(self, scores: Mapping[str, float | str]) -> float:
        """Return the score, negated if lower is better. A missing score or NaN is worse than any other."""
        value = scores.get(self.key, math.nan)
        if isinstance(value, str):
            raise ValueError(f"The monitor {self.key!r} is text ({value!r}), but it must be a number.")
        return -math.inf if math.isnan(value) else self._sign * value

    def warn_if_too_small_for(self, min_delta: float, run: Run, callback: str) -> None:
        """Warn if the score has improved steadily and clearly, but is so small that no epoch could gain `min_delta`."""
        rows = validation_rows(run.history) if run.counts_steps else epoch_rows(run.history)
        scores = [self._sign * value for value in rows.columns[self.key] if not math.isnan(value)]
        if len(scores) < 2 or abs(scores[0]) > min_delta or any(new <= old for old, new in pairwise(scores)):
            return
        if scores[-1] - scores[0] > _CLEAR_IMPROVEMENT * abs(scores[0]):
            warn(
                f"{callback} finds no improvement, though {self.key} went from {self._sign * scores[0]:.3g} to "
                f"{self._sign * scores[-1]:.3g}: its default min_delta, {min_delta:g}, is more than the score itself. "
                "Pass a smaller min_delta, such as 0, or scale the targets to about 1."
            )
