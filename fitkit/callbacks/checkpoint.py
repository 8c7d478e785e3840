"""The user's choice of when checkpoints are written, and which are kept."""

from collections.abc import Sequence

from fitkit.base.arguments import optional_count, positive_number, whole_number
from fitkit.base.foreign_arguments import explains_arguments
from fitkit.callbacks.base import Callback
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.callbacks.monitor import Monitor, checked_mode
from fitkit.records.events import Run
from fitkit.records.logbook import Logged
from fitkit.records.results import FitResult, Scores

_SECONDS_BETWEEN_SAVES_IN_AN_EPOCH = 180.0
# Checkpoints should cost under 5% of training time. Periodic saves get half of that, so train for 40 times the last
# save's duration before the next. The other half is for the last save, and for the best epochs held in memory.
_MIN_TRAIN_TO_SAVE_RATIO = 40


class Checkpoint(Callback):
    """Says when a trainer with a `directory` saves, and how many checkpoints it keeps.

    The end of a fit and a stop are always saved, and the end of each fit is kept. If no `every_*` is given, the ends
    of epochs are saved as often as keeps their cost under 5% of training, and a long epoch every three minutes. A fit
    that is counted in steps is saved after its validations in the same way, and those are what it ranks.

    Args:
        every_steps: Save after each step whose number is a multiple of this.
        every_epochs: Save after each epoch whose number is a multiple of this.
        every_seconds: Save once this long has passed since the last save.
        keep_last: How many of the newest checkpoints to keep.
        keep_best: How many of the best epochs, or validations, to keep.
        monitor: The score that says which are the best. The default is that of early stopping, else "val_loss",
            else "loss". It may be a name in a callback's `logs`.
        mode: "min" or "max". It is needed only for a score that declares no direction.
    """

    @explains_arguments
    def __init__(
        self,
        every_steps: int | None = None,
        *,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        keep_last: int = 2,
        keep_best: int = 1,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.every_steps = optional_count("every_steps", every_steps)
        self.every_epochs = optional_count("every_epochs", every_epochs)
        self.every_seconds = None if every_seconds is None else positive_number("every_seconds", every_seconds)
        self.keep_last = whole_number("keep_last", keep_last)
        self.keep_best = whole_number("keep_best", keep_best, least=0)
        self.monitor = monitor
        self.mode = checked_mode(mode)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        if isinstance(self.monitor, str) and self.monitor in run.logs:
            Monitor(run, self.monitor, self.mode).warn_if_never_logged(run, result, "Checkpoint")


class CheckpointPolicy:
    """Answers the loop's questions about saving, by the last `Checkpoint` among a fit's callbacks.

    So a fit's own `Checkpoint` overrides the trainer's.
    """

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        chosen = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
        self._settings = chosen[-1] if chosen else Checkpoint()
        self._monitor = _choose_monitor(self._settings, callbacks, run)
        self.monitor = self._monitor.key
        self.monitor_is_logged = self._monitor.is_logged
        self.keep_last = self._settings.keep_last
        self.keep_best = self._settings.keep_best

    @property
    def _is_automatic(self) -> bool:
        return not (self._settings.every_steps or self._settings.every_epochs or self._settings.every_seconds)

    def signed_score(self, scores: Scores) -> float:
        return self._monitor.signed_score(scores)

    def is_judged(self, run: Run, logged: Logged) -> bool:
        return self._monitor.is_judged(run, logged)

    def wants_step(self, step: int) -> bool:
        return self._settings.every_steps is not None and step % self._settings.every_steps == 0

    def wants_time(self, seconds_since_save: float) -> bool:
        period = _SECONDS_BETWEEN_SAVES_IN_AN_EPOCH if self._is_automatic else self._settings.every_seconds
        return period is not None and seconds_since_save >= period

    def wants_scores(self, epoch: int | None, seconds_since_save: float, seconds_per_save: float) -> bool:
        if self._is_automatic:
            return seconds_since_save >= _MIN_TRAIN_TO_SAVE_RATIO * seconds_per_save
        if epoch and self._settings.every_epochs and epoch % self._settings.every_epochs == 0:
            return True
        return self.wants_time(seconds_since_save)


def _choose_monitor(settings: Checkpoint, callbacks: Sequence[Callback], run: Run) -> Monitor:
    if settings.monitor is not None:
        return Monitor(run, settings.monitor, settings.mode)
    for callback in callbacks:
        if isinstance(callback, EarlyStopping):
            return Monitor(run, callback.monitor, callback.mode)
    return Monitor(run, "val_loss" if run.validation_sets else "loss", settings.mode)
