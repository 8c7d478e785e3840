"""Ending a fit that has stopped improving."""

import math
from typing import Any

from fitkit.base.arguments import flag, known_name, number_within, whole_number
from fitkit.base.text import counted
from fitkit.callbacks.base import Callback
from fitkit.callbacks.monitor import Monitor
from fitkit.records.events import Run
from fitkit.records.results import FitResult, Scores

STOPPED_EARLY = "early stopping"  # How its reason begins, in stored runs too.


class EarlyStopping(Callback):
    """Stop after `patience` epochs in a row that beat the best score by no more than `min_delta`.

    The best epoch is the one with the best score, however small its lead. With `restore_best` its weights
    and statistics are put back when the fit returns, whether or not the stop fired. `mode` is "min" or
    "max", and is needed only for a score that declares no direction.
    """

    _resume_settings = ("patience", "monitor", "min_delta", "restore_best", "mode")

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str = "val_loss",
        min_delta: float = 1e-3,
        restore_best: bool = True,
        mode: str | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience)
        self.monitor = monitor
        self.min_delta = number_within("min_delta", min_delta, 0)
        self.restore_best = flag("restore_best", restore_best)
        self.mode = None if mode is None else known_name("mode", mode, ("min", "max"))

    def on_fit_begin(self, run: Run) -> None:
        self._monitor = Monitor(run, self.monitor, self.mode)
        self._best_merit = -math.inf
        self._best_epoch: int | None = None
        self._best_weights: list[Any] | None = None
        self._waited = 0

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if self.monitor not in scores:
            run.best_epoch = self._best_epoch
            return
        merit = self._monitor.merit(scores)
        self._waited = 0 if merit - self._best_merit > self.min_delta else self._waited + 1
        if merit > self._best_merit:
            self._best_merit, self._best_epoch = merit, run.epoch
            if self.restore_best:
                self._best_weights = run._engine.weights()
        run.best_epoch = self._best_epoch
        if self._waited >= self.patience:
            run.stop(
                f"{STOPPED_EARLY}: {self.monitor} did not improve for {counted(self.patience, 'epoch')}", final=True
            )

    def get_state(self) -> dict[str, Any]:
        return {
            "merit": self._best_merit,
            "epoch": self._best_epoch,
            "weights": self._best_weights,
            "waited": self._waited,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._best_merit, self._best_epoch = state["merit"], state["epoch"]
        self._best_weights, self._waited = state["weights"], state["waited"]

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        weights, self._best_weights = self._best_weights, None
        if weights is not None and result.error is None:
            run._engine.set_weights(weights)
            run._engine.after_restoring()
