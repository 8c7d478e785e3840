"""Warnings for a learning rate that does not follow the course which the user is likely to have in mind."""

import inspect
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fitkit.base.text import counted
from fitkit.base.warner import Warner
from fitkit.runtime.learner import Learner
from fitkit.schedules import FromFunction, Schedule, StepFunction
from fitkit.step.optimizers.direction import schedule_count, trial_updates
from fitkit.step.optimizers.optimizer import Optimizer
from fitkit.tracing.eager import is_eager
from fitkit.tracing.strictness import lenient

_SAMPLED_STEPS = 100
_NEGLIGIBLE_SHARE_OF_THE_PEAK = 1e-6
_ENDED_BY = 0.45  # A share of the fit. A schedule that is meant for the first half is left alone.
_RESTARTS_THAT_SHOW_A_LOOP = 3
_COUNTS_STEPS = "A schedule counts optimizer steps, not epochs."


class ScheduleUse(NamedTuple):
    """The function that a trainer's last fit had as its `lr`, and how many fits in a row have had it."""

    function: StepFunction | None = None
    fits: int = 0

    def followed_by(self, function: StepFunction | None) -> "ScheduleUse":
        return ScheduleUse(function, self.fits + 1 if function is self.function else 1)


def warn_of_schedule(
    schedule: Schedule, use: ScheduleUse, epochs: float | None, steps: int | None, warner: Warner
) -> None:
    """Warn of a user's schedule that seems to count epochs, or to go on from fit to fit.

    `epochs` and `steps` are the fit's length in each, if that is known.
    """
    if not isinstance(schedule, FromFunction) or use.function is None:
        return
    per_epoch = round(steps / epochs) if steps and epochs else None
    if per_epoch != 1 and _takes_an_epoch(use.function):
        warner.warn(
            "ignored_lr",
            f"The lr schedule's argument is named for epochs, but it gets the number of the step. {_COUNTS_STEPS} "
            f"Write `lambda step: schedule(step // {per_epoch or 'steps_per_epoch'})`.",
            subject="epochs",
        )
    elif steps is not None and _mostly_follows_the_end(schedule.values(_sample_of(steps))[0]):
        warner.warn(
            "ignored_lr",
            f"The lr schedule falls to 0, or nearly, within the first half of this fit's {counted(steps, 'step')}, "
            f"so the rest will train nothing. {_COUNTS_STEPS} Give it the length {steps}.",
            subject="ended",
        )
    elif steps is not None and use.fits >= _RESTARTS_THAT_SHOW_A_LOOP and _goes_on_after(schedule, steps):
        warner.warn(
            "ignored_lr",
            f"{use.fits} fits in a row have had the same lr schedule. It starts from step 0 in each, so it never gets "
            f"past step {steps}. Make one longer fit, or pass `lambda step: schedule(start + step)` with "
            "`start = trainer.state.step`.",
            subject="restarted",
        )


@lenient()
def warn_of_own_optimizer(learner: Learner, steps: int | None) -> None:
    """Warn of a user's optimizer that goes uphill, or whose built-in schedule is over for most of the next `steps`."""
    update = learner.update
    if not update.runs_users_code or is_eager():
        return
    leaves = learner.get_optimizer_state()
    states = (
        None if leaves is None else update.optimizer_states(update.unflatten(leaves[: update.leaf_count]).optimizer)
    )
    for number, rule in enumerate(update.rules):
        if not rule.optimizer.is_builtin:
            done = 0 if states is None else schedule_count(states[number])
            _warn_of_direction(rule.optimizer, done, steps, learner.split.parts.warner)


def _warn_of_direction(optimizer: Optimizer, done: int, steps: int | None, warner: Warner) -> None:
    counts = np.append(_sample_of(done or 1), done + _sample_of(steps or 2))
    updates = trial_updates(optimizer, counts)
    if updates is None:
        return
    if (updates >= 0).all() and updates.any():
        warner.warn(
            "uphill_optimizer",
            "The optimizer moves the weights along the gradient, so it will raise the loss. Optax's updates are added "
            "to the weights, and its scale_by_* transformations keep the gradient's sign. End the chain with "
            "optax.scale_by_learning_rate(lr), once, or use a whole optimizer such as optax.adam.",
        )
    elif steps is not None and _mostly_follows_the_end(abs(updates[-_SAMPLED_STEPS:]), abs(updates).max()):
        warner.warn(
            "ignored_lr",
            f"The schedule inside the optimizer is at 0, or nearly, for most of this fit's {counted(steps, 'step')}, "
            f"which will train nothing. {_COUNTS_STEPS} It goes on from fit to fit, and has counted {done}. Make it "
            "longer, or pass optimizer=optax.adam, say, and give the schedule to the fit as lr.",
            subject="ended",
        )


def _sample_of(steps: int) -> np.ndarray:
    return np.linspace(0, steps - 1, _SAMPLED_STEPS).round().astype(int)


def _takes_an_epoch(function: StepFunction) -> bool:
    with suppress(TypeError, ValueError, StopIteration):
        return "epoch" in next(iter(inspect.signature(function).parameters)).split("_")
    return False


def _mostly_follows_the_end(rates: np.ndarray, peak: float = 0.0) -> bool:
    """Return whether the rates are negligible from before their middle on."""
    negligible = _NEGLIGIBLE_SHARE_OF_THE_PEAK * min(max(peak, rates.max()), 1)
    return bool(rates[int(_ENDED_BY * len(rates)) :].max() < negligible)


def _goes_on_after(schedule: Schedule, steps: int) -> bool:
    try:
        rates, _ = schedule.values(steps + _sample_of(steps))
    except Exception:  # It is defined for one fit only.
        return False
    repeats = np.allclose(rates, schedule.values(_sample_of(steps))[0], rtol=1e-4, atol=0)
    return not repeats and not np.allclose(rates, rates[0], rtol=1e-4, atol=0)
