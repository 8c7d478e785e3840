"""Lowering the learning rate when a score has stopped improving."""

import math

from fitkit.base.arguments import number_within, whole_number
from fitkit.base.foreign_arguments import explains_arguments
from fitkit.callbacks.monitor import Monitor, ScoreWatcher, checked_mode
from fitkit.records.events import Run
from fitkit.records.results import Scores

_MIN_DELTA = 1e-4


class ReduceLROnPlateau(ScoreWatcher):
    """Lowers the learning rate once a score has not improved for some epochs. It works on top of any schedule.

    In a fit that is counted in steps, validations take the place of epochs.

    Args:
        factor: The number that the learning rate is multiplied by each time.
        patience: Lower it after this many validated epochs in a row without an improvement.
        monitor: The score to follow, by its key in the history. For a name in a callback's `logs`, each logged
            value takes the place of an epoch.
        min_delta: A score must beat the best so far by more than this to count as an improvement.
        cooldown: How many epochs after a reduction do not count towards the next.
        min_lr: No learning rate is lowered below this.
        mode: "min" or "max". It is needed only for a score that declares no direction. "auto" means None.
    """

    resume_settings = ("factor", "patience", "monitor", "min_delta", "cooldown", "min_lr", "mode")

    @explains_arguments
    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 3,
        *,
        monitor: str = "val_loss",
        min_delta: float = _MIN_DELTA,
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.factor = number_within("factor", factor, 1e-6, 0.999999)
        self.patience = whole_number("patience", patience)
        self.monitor = monitor
        self.mode = checked_mode(mode)
        self.min_delta = number_within("min_delta", min_delta, 0)
        self.min_lr = number_within("min_lr", min_lr, 0)
        self.cooldown = whole_number("cooldown", cooldown, least=0)

    def on_fit_begin(self, run: Run) -> None:
        run.scale_lr(1)  # This refuses, before step 1, an optimizer whose learning rate is built in.
        self._monitor = Monitor(run, self.monitor, self.mode)
        self._best_score = -math.inf
        self._epochs_waited = 0
        self._cooldown_left = 0
        self._has_reduced = False

    def _judge(self, run: Run, scores: Scores) -> None:
        if self.monitor not in scores:  # This epoch was not validated.
            return
        score = self._monitor.signed_score(scores)
        has_improved = score - self._best_score > self.min_delta
        if has_improved:
            self._best_score = score

        if self._cooldown_left:
            self._cooldown_left -= 1
            self._epochs_waited = 0
        elif has_improved:
            self._epochs_waited = 0
        else:
            self._epochs_waited += 1

        if self._epochs_waited >= self.patience:
            if self.min_delta == _MIN_DELTA and not self._has_reduced:
                self._monitor.warn_if_too_small_for(self.min_delta, run, "ReduceLROnPlateau")
            self._has_reduced = True
            run.scale_lr(self.factor, floor=self.min_lr)
            self._epochs_waited = 0
            self._cooldown_left = self.cooldown

    def get_state(self) -> tuple[float, int, int]:
        return self._best_score, self._epochs_waited, self._cooldown_left

    def set_state(self, state: tuple[float, int, int]) -> None:
        self._best_score, self._epochs_waited, self._cooldown_left = state
