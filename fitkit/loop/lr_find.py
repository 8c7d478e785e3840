"""The learning rate finder: a short fit of a copy of the model, at a learning rate that grows with each step."""

import numpy as np

from fitkit.analysis.sweep import RateSweep, smoothed
from fitkit.callbacks.base import Callback
from fitkit.errors import NonFiniteLossError
from fitkit.loop.controls import Stopper
from fitkit.loop.fit import Fit
from fitkit.loop.plan import Length, Plan
from fitkit.records.events import Run, Steps
from fitkit.records.results import TrainerState
from fitkit.runtime.learner import Learner
from fitkit.schedules import Sweep

# The first learning rates are tiny. A loss that is not finite this early is the model's fault, and is raised.
_STEPS_AT_HARMLESS_RATES = 8


class _LossCollector(Callback):
    """Keeps each step's loss, and ends the fit after `steps` steps or once the loss has blown up."""

    def __init__(self, steps: int) -> None:
        self.every_steps = steps
        self.losses = np.empty(0)

    def on_steps(self, run: Run, steps: Steps) -> None:
        self.losses = np.append(self.losses, steps.loss)
        if len(smoothed(self.losses)) < len(self.losses):  # Smoothing cuts the curve where it blows up.
            run.stop("diverged", alone=True)

    def on_interval(self, run: Run) -> None:
        run.stop("done", alone=True)


def sweep(learner: Learner, schedule: Sweep, stopper: Stopper) -> RateSweep:
    """Train the learner, which must hold a copy of the model, and return the loss at each learning rate."""
    collector = _LossCollector(schedule.steps)
    # An epoch has at least one step, so this many epochs are enough, and the collector ends the fit.
    plan = Plan(Length(epochs=schedule.steps, steps=None), schedule, expects_divergence=True)
    run = Run(learner.split.parts.adapter.module)
    try:
        Fit(plan, learner, [], TrainerState(), run, stopper, [collector]).execute()
    except NonFiniteLossError:
        if len(collector.losses) < _STEPS_AT_HARMLESS_RATES:
            raise
    stopper.interrupter.reset()  # The sweep's own stop is not to show in the trainer's interrupter.
    learning_rates, _ = schedule.values(np.arange(len(collector.losses)))
    return RateSweep.of(learning_rates, collector.losses)
