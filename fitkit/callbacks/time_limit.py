"""Ending a fit by the clock."""

import time

from fitkit.base.arguments import positive_number
from fitkit.callbacks.base import Callback
from fitkit.records.events import Run, Steps


class TimeLimit(Callback):
    """Stops a fit gracefully after a time. A resumed fit goes on, with as much time again.

    Args:
        seconds: How long the fit may run. The two fits of `fine_tune` share this time.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = positive_number("seconds", seconds)
        self._deadline: float | None = None

    def on_fit_begin(self, run: Run) -> None:
        if self._deadline is None or not run.is_continuation:
            self._deadline = time.monotonic() + self.seconds

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.kind == "fit" and self._deadline is not None and time.monotonic() >= self._deadline:
            run.stop(f"the time limit of {self.seconds:g} s was reached", alone=True)
