"""Ending a fit by the clock."""

import time

from fitkit.base.arguments import positive_number
from fitkit.callbacks.base import Callback
from fitkit.records.events import Run, Steps


class TimeLimit(Callback):
    """Stop gracefully once the fit has run for `seconds`. A resumed fit goes on, with as much time again."""

    def __init__(self, seconds: float) -> None:
        self.seconds = positive_number("seconds", seconds)
        self._ends_at: float | None = None

    def on_fit_begin(self, run: Run) -> None:
        if self._ends_at is None or not run._continues:
            self._ends_at = time.monotonic() + self.seconds

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.epochs and self._ends_at is not None and time.monotonic() >= self._ends_at:
            run._control.stop(f"the time limit of {self.seconds:g} s was reached")
