"""Lowering the rate when a score has stopped improving."""

import math
from typing import Any

from fitkit.base.arguments import known_name, number_within, whole_number
from fitkit.callbacks.base import Callback
from fitkit.callbacks.monitor import Monitor
from fitkit.records.events import Run
from fitkit.records.results import Scores


class ReduceLROnPlateau(Callback):
    """Multiply the rate by `factor` after `patience` epochs in a row that gain no more than `min_delta`.

    Then `cooldown` epochs do not count. It works on top of a schedule, and lowers no rate below `min_lr`.
    """

    _resume_settings = ("factor", "patience", "monitor", "min_delta", "cooldown", "min_lr", "mode")

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 3,
        *,
        monitor: str = "val_loss",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.factor, self.patience = number_within("factor", factor, 1e-6, 0.999999), whole_number("patience", patience)
        self.monitor, self.mode = monitor, None if mode is None else known_name("mode", mode, ("min", "max"))
        self.min_delta, self.min_lr = number_within("min_delta", min_delta, 0), number_within("min_lr", min_lr, 0)
        self.cooldown = whole_number("cooldown", cooldown, least=0)

    def on_fit_begin(self, run: Run) -> None:
        run.scale_lr(1)  # Refuses an optimizer whose rate is built in.
        self._monitor, self._best, self._waited, self._resting = Monitor(run, self.monitor, self.mode), -math.inf, 0, 0

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if self.monitor not in scores:
            return
        if is_better := (merit := self._monitor.merit(scores)) - self._best > self.min_delta:
            self._best = merit
        self._waited, self._resting = 0 if is_better or self._resting else self._waited + 1, max(0, self._resting - 1)
        if self._waited >= self.patience:
            run.scale_lr(self.factor, floor=self.min_lr)
            self._waited, self._resting = 0, self.cooldown

    def get_state(self) -> Any:
        return self._best, self._waited, self._resting

    def set_state(self, state: Any) -> None:
        self._best, self._waited, self._resting = state
