"""When checkpoints are written, and which are kept."""

from fitkit.base.arguments import known_name, optional_count, positive_number, whole_number
from fitkit.callbacks.base import Callback

_SECONDS_WITHIN_AN_EPOCH = 180.0
_TRAINING_PER_SAVING = 40  # Half of the 5%; the rest is for the save at the end, and the best epochs held in memory.


class Checkpoint(Callback):
    """The policy for a trainer's `directory`. There is always a checkpoint at the end of a fit, and at a stop.

    With no `every_*`, epoch ends are saved as often as keeps their cost under 5% of training, and a long epoch
    every three minutes. Kept are the last `keep_last`, the `keep_best` best epochs by `monitor`, and the end of
    each fit. `monitor` defaults to that of early stopping, else "val_loss", else "loss".
    """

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
        self.mode = None if mode is None else known_name("mode", mode, ("min", "max"))

    @property
    def _is_automatic(self) -> bool:
        return not (self.every_steps or self.every_epochs or self.every_seconds)

    def _is_time(self, seconds_since_save: float) -> bool:
        period = _SECONDS_WITHIN_AN_EPOCH if self._is_automatic else self.every_seconds
        return period is not None and seconds_since_save >= period

    def _wants_epoch(self, epoch: int, seconds_since_save: float, seconds_per_save: float) -> bool:
        if self._is_automatic:
            return seconds_since_save >= _TRAINING_PER_SAVING * seconds_per_save
        return bool(self.every_epochs and epoch % self.every_epochs == 0) or self._is_time(seconds_since_save)
