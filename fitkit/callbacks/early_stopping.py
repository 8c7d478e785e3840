"""Ending a fit that has stopped improving."""

import math
from typing import Any

from fitkit.base.arguments import flag, number_within, whole_number
from fitkit.base.foreign_arguments import explains_arguments
from fitkit.base.text import counted
from fitkit.callbacks.monitor import Monitor, ScoreWatcher, checked_mode
from fitkit.records.events import Run, Snapshot
from fitkit.records.results import FitResult, Scores

_MIN_DELTA = 1e-3
_REASON = "early stopping"  # Stored runs have only these words to tell an early stop from another.


def stopped_early(result: FitResult) -> bool:
    """Return whether `EarlyStopping` ended this fit, also if the result was restored from a checkpoint."""
    return result.stop_reason is not None and result.stop_reason.startswith(_REASON)


class EarlyStopping(ScoreWatcher):
    """Stops a fit once a score has not improved for some epochs.

    The best epoch is the one with the best score, however small its lead. In a fit that is counted in steps,
    validations take the place of epochs.

    Args:
        patience: Stop after this many validated epochs in a row without an improvement.
        monitor: The score to follow, by its key in the history. For a name in a callback's `logs`, each logged
            value takes the place of an epoch.
        min_delta: A score must beat the best so far by more than this to count as an improvement.
        restore_best: Whether to put the best epoch's weights and statistics back when the fit returns, whether or not
            it was stopped early.
        mode: "min" or "max". It is needed only for a score that declares no direction. "auto" means None.
        restore_best_weights: Keras's name for `restore_best`, which it overrides.
    """

    resume_settings = ("patience", "monitor", "min_delta", "restore_best", "mode")

    @explains_arguments
    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str = "val_loss",
        min_delta: float = _MIN_DELTA,
        restore_best: bool = True,
        mode: str | None = None,
        restore_best_weights: bool | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience)
        self.monitor = monitor
        self.min_delta = number_within("min_delta", min_delta, 0)
        self.restore_best = flag("restore_best", restore_best)
        if restore_best_weights is not None:
            self.restore_best = flag("restore_best_weights", restore_best_weights)
        self.mode = checked_mode(mode)

    def on_fit_begin(self, run: Run) -> None:
        self._monitor = Monitor(run, self.monitor, self.mode)
        self._best_score = -math.inf
        self._best_epoch: int | None = None
        self._best_step: int | None = None
        self._best_weights: Snapshot | None = None
        self._epochs_waited = 0

    def _judge(self, run: Run, scores: Scores) -> None:
        if self.monitor not in scores:  # This epoch was not validated.
            self._show_best(run)
            return
        score = self._monitor.signed_score(scores)
        if score - self._best_score > self.min_delta:
            self._epochs_waited = 0
        else:
            self._epochs_waited += 1
        if score > self._best_score:
            self._best_score = score
            self._best_epoch = run.epoch
            self._best_step = run.step
            if self.restore_best:
                self._best_weights = run.snapshot(optimizer=False)
        self._show_best(run)
        if self._epochs_waited >= self.patience:
            if self.min_delta == _MIN_DELTA:
                self._monitor.warn_if_too_small_for(self.min_delta, run, "Early stopping")
            unit = "validation" if run.counts_steps else "epoch"
            waited = counted(self.patience, "logged value" if self._monitor.is_logged else unit)
            run.stop(f"{_REASON}: {self.monitor} did not improve for {waited}", final=True)

    def _show_best(self, run: Run) -> None:
        run.best_epoch = self._best_epoch
        run.best_step = self._best_step

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        best_weights = self._best_weights
        self._best_weights = None
        if best_weights is not None and result.error is None:
            run.restore(best_weights)
        super().on_fit_end(run, result)

    def get_state(self) -> dict[str, Any]:
        return {
            "merit": self._best_score,
            "epoch": self._best_epoch,
            "step": self._best_step,
            "weights": self._best_weights,
            "waited": self._epochs_waited,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._best_score = state["merit"]
        self._best_epoch = state["epoch"]
        self._best_step = state.get("step")
        self._best_weights = state["weights"]
        self._epochs_waited = state["waited"]
