"""What the experiment trackers share: which points they log, under which names, and their one warning."""

import inspect
import math
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Self

from fitkit.base.arguments import whole_number
from fitkit.base.scores import TRAIN
from fitkit.callbacks.base import Callback
from fitkit.errors import warn
from fitkit.records.events import Run, Steps
from fitkit.records.logbook import Logged
from fitkit.records.results import Evaluation, FitResult, Scores


class Point(NamedTuple):
    """One value of a score, placed at the number of steps done."""

    key: str
    value: float | str
    step: int


def safe_name(name: str) -> str:
    """Return a name that stays distinct and is harmless as a file name, which MLflow's file store makes of it."""
    kept = re.sub(r"[^A-Za-z0-9_ -]+", "_", name)[:80]
    return kept if kept == name else f"{kept}-{zlib.crc32(name.encode(errors='replace')):08x}"


class Tracker(Callback):
    """Turn the hooks into points for a subclass to log.

    The scores of epochs, or of the validations of a fit that is counted in steps, go by their history keys. Steps go
    as "step/loss" and the like, evaluated sets as "name/score", and the values of `run.log` by their own names.
    A tracker only observes, so a subclass reports a failure to log with `_warn_once` and does not raise.
    """

    is_observer = True

    def __init__(self, log_every: int) -> None:
        self.log_every = whole_number("log_every", log_every)
        self._has_warned = False
        self._has_ended = False

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Return a new tracker with the same arguments. Open files and connections cannot be copied."""
        return type(self)(**{name: getattr(self, name) for name in inspect.signature(type(self)).parameters})

    def _begin(self, run: Run) -> None:
        """Prepare for a fit or an evaluation."""
        raise NotImplementedError

    def _log(self, run: Run, points: list[Point]) -> None:
        """Log the points, or keep them for later. The list may be empty."""
        raise NotImplementedError

    def _end(self, run: Run, error: BaseException | None) -> None:
        """Finish a fit or an evaluation, which is about to raise `error` if there is one."""
        raise NotImplementedError

    def _flush(self) -> None:
        """Deliver the points that were logged after `_end`."""
        raise NotImplementedError

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def on_fit_begin(self, run: Run) -> None:
        self._has_warned = False
        self._has_ended = False
        self._begin(run)

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.kind == "fit" and steps.split == TRAIN:
            by_name = {"loss": steps.loss, "lr": steps.lr, **steps.terms}
            columns = {f"step/{safe_name(name)}": values for name, values in by_name.items()}
            points = [
                Point(key, float(values[index]), steps.first + index)
                for index in range(-steps.first % self.log_every, len(steps), self.log_every)
                for key, values in columns.items()
                if not math.isnan(values[index])
            ]
            self._log(run, points)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if run.kind == "evaluation":
            self._log_scores(run, f"{safe_name(split)}/", scores)

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.counts_steps:
            self._log_scores(run, "", scores)
        elif run.is_mid_epoch:
            self._log_scores(run, "step/", scores)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        self._log_scores(run, "", {"epoch": float(run.epoch), **({} if run.counts_steps else scores)})

    def on_log(self, run: Run, logged: Logged) -> None:
        self._log(run, [Point(safe_name(name), value, logged.step) for name, value in logged.values.items()])
        if self._has_ended:  # A later callback has logged in its last hook, so nothing else would send the values.
            self._flush()

    def _log_scores(self, run: Run, prefix: str, scores: Mapping[str, float | str]) -> None:
        self._log(run, [Point(prefix + safe_name(name), value, run.step) for name, value in scores.items()])

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        self._has_ended = True
        self._end(run, result.error)

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self.on_fit_end(run, result)
