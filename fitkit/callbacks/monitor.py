"""Following one score from epoch to epoch or from validation to validation, or one of the values of `run.log`."""

import math
from collections.abc import Mapping
from itertools import pairwise

from fitkit.base.arguments import known_name, nearest_first
from fitkit.base.scores import TRAIN, VALID_PREFIX
from fitkit.callbacks.base import Callback
from fitkit.errors import warn
from fitkit.history import epoch_rows, validation_rows
from fitkit.records.events import Run
from fitkit.records.logbook import Logged
from fitkit.records.results import FitResult, Scores

# A score that has improved by this share of its first value was not on a plateau.
_CLEAR_IMPROVEMENT = 0.25
# What these hooks log is no result of training: it comes before or after the fit, or is of weights that are given up.
_UNJUDGED_HOOKS = ("on_fit_begin", "set_state", "on_divergence", "on_restore", "on_fit_end")


def checked_mode(mode: str | None) -> str | None:
    return None if mode in (None, "auto") else known_name("mode", mode, ("min", "max"))


class ScoreWatcher(Callback):
    """A callback that goes by each epoch's scores, or in a fit that is counted in steps by each validation's.

    If it monitors a name that a callback logs, it goes by each of that name's values instead.
    """

    _monitor: "Monitor"

    def _judge(self, run: Run, scores: Scores) -> None:
        raise NotImplementedError

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.counts_steps:
            self._warn_if_too_late(run)
            self._judge(run, scores)

    def _warn_if_too_late(self, run: Run) -> None:
        """Warn if a stream has turned out to end no epoch, so that the fit's only validation is at its last step."""
        is_only_one = run.step == run.last_step and len(run.history.validations) == 1
        may_be_endless = run.splits[TRAIN].steps is None
        if is_only_one and may_be_endless and not (run.settings.get("validate_every_steps") or self._monitor.is_logged):
            warn(
                f"{type(self).__name__} had nothing to go by until the last step, since the stream ended no epoch. "
                "Give the Trainer validate_every_steps, or the Stream steps_per_epoch."
            )

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if not run.counts_steps:
            self._judge(run, scores)

    def on_log(self, run: Run, logged: Logged) -> None:
        if run.kind == "fit" and self._monitor.is_judged(run, logged):
            self._judge(run, Scores(logged.values))

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._monitor.warn_if_never_logged(run, result, type(self).__name__)


class Monitor:
    """The key of a score and its direction, checked against a run.

    Args:
        run: The fit whose epochs give the score.
        key: The score's key in the history, such as "val_loss", or a name in a callback's `logs`.
        mode: "min" or "max", or None for the direction that the score declares.

    Attributes:
        is_logged: Whether its values come from `run.log`.
    """

    def __init__(self, run: Run, key: str, mode: str | None) -> None:
        self.is_logged = isinstance(key, str) and key in run.logs
        if isinstance(key, str) and key.startswith(VALID_PREFIX) and not (run.validation_sets or self.is_logged):
            raise ValueError(
                f"The monitor {key!r} needs a validation set, and this trainer has none. "
                'Use fk.Trainer(model, train, valid), or monitor="loss". model.fit takes validation_split=.'
            )
        if not (self.is_logged or (isinstance(key, str) and key in run.scores)):
            raise ValueError(
                f"Unknown monitor {key!r}. Valid names, nearest first: {nearest_first(key, [*run.scores, *run.logs])}. "
                f'To monitor a value of run.log, declare it in the class of its callback: logs = {{{key!r}: "max"}}.'
            )
        self.key = key
        mode = mode or run.logs.get(key)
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

    def is_judged(self, run: Run, logged: Logged) -> bool:
        """Return whether a call of `run.log` has scored the current weights by this monitor."""
        if self.key not in logged.values or logged.hook in _UNJUDGED_HOOKS:
            return False
        if logged.hook in ("on_steps", None):
            raise ValueError(
                f"The monitor {self.key!r} was logged in {logged.hook or 'another thread'}, while steps were running, "
                "so it belongs to no weights that could be kept. Log it in on_interval, on_validation or on_epoch_end."
            )
        return logged.step >= run.first_step

    def warn_if_never_logged(self, run: Run, result: FitResult, callback: str) -> None:
        """Warn at the end of a whole fit if the callback that declared the monitor gave it no value."""
        is_whole = result.error is None and result.stop_reason is None
        if self.is_logged and is_whole and self.key not in run.history.logged:
            warn(
                f"{callback} monitors {self.key!r}, but no callback has logged it in this fit, so it had no effect. "
                "Check the name that run.log is given, and that every_steps is no longer than the fit."
            )

    def warn_if_too_small_for(self, min_delta: float, run: Run, callback: str) -> None:
        """Warn if the score has improved steadily and clearly, but is so small that no epoch could gain `min_delta`."""
        rows = validation_rows(run.history) if run.counts_steps else epoch_rows(run.history)
        values = [value for _, value in run.history.logged[self.key]] if self.is_logged else rows.columns[self.key]
        scores = [self._sign * value for value in values if not math.isnan(value)]
        if len(scores) < 2 or abs(scores[0]) > min_delta or any(new <= old for old, new in pairwise(scores)):
            return
        if scores[-1] - scores[0] > _CLEAR_IMPROVEMENT * abs(scores[0]):
            warn(
                f"{callback} finds no improvement, though {self.key} went from {self._sign * scores[0]:.3g} to "
                f"{self._sign * scores[-1]:.3g}: its default min_delta, {min_delta:g}, is more than the score itself. "
                "Pass a smaller min_delta, such as 0, or scale the targets to about 1."
            )
