"""A short fit of a copy, at a rate that grows at each step."""

import numpy as np

from fitkit.analysis.sweep import RateSweep, smoothed
from fitkit.callbacks.base import Callback
from fitkit.errors import NonFiniteLossError
from fitkit.loop.fit import Fit, Plan
from fitkit.records.events import Run, Steps
from fitkit.records.results import TrainerState
from fitkit.runtime.learner import Learner, OptimizerState
from fitkit.runtime.preflight import BoundSplit
from fitkit.schedules import Sweep

_STEPS_AT_HARMLESS_RATES = 8


class _Watch(Callback):
    def __init__(self, steps: int) -> None:
        self.every_steps, self.losses = steps, np.empty(0)

    def on_steps(self, run: Run, steps: Steps) -> None:
        self.losses = np.append(self.losses, steps.loss)
        if len(smoothed(self.losses)) < len(self.losses):
            run._control.stop("diverged")

    def on_interval(self, run: Run) -> None:
        run._control.stop("done")


def sweep(split: BoundSplit, schedule: Sweep, seed: int, run: Run) -> RateSweep:
    watch, learner = _Watch(schedule.steps), Learner(split, OptimizerState(), seed)
    fit = Fit(Plan(schedule.steps, schedule, None, is_a_trial=True), learner, None, TrainerState(), run, [watch])
    try:
        fit.execute()
    except NonFiniteLossError:
        if len(watch.losses) < _STEPS_AT_HARMLESS_RATES:
            raise
    run._control.reset()
    return RateSweep.of(schedule.values(np.arange(len(watch.losses)))[0], watch.losses)
