"""Carrying on after a step that was not finite."""

import math
from typing import Any

from fitkit.base.arguments import number_within, whole_number
from fitkit.base.scores import TRAIN
from fitkit.callbacks.base import Callback
from fitkit.errors import NonFiniteLossError, warn
from fitkit.records.events import Run, Steps
from fitkit.records.results import FitResult

_MOST_WORSENING = 3


class Rollback(Callback):
    """When a step is not finite, go back to the last good state, multiply the rate by `factor`, and carry on.

    The state (weights and optimizer) is kept at the start of each epoch, and at multiples of `every_steps`, unless the
    loss has blown up by then. Training goes on from the batch that failed. After `retries` times the error is raised.
    """

    _resume_settings = ("factor", "retries", "every_steps")

    def __init__(self, factor: float = 0.25, retries: int = 3, *, every_steps: int = 500) -> None:
        self.factor, self.retries = number_within("factor", factor, 1e-6, 1), whole_number("retries", retries)
        self.every_steps = whole_number("every_steps", every_steps)

    def on_fit_begin(self, run: Run) -> None:
        run.scale_lr(1)  # Refuses an optimizer whose rate is built in.
        self._state: dict[str, Any] = {"good": None, "untried": None, "used": 0, "first": math.nan}

    def on_steps(self, run: Run, steps: Steps) -> None:
        """A state is good once the step after it has shown a sane loss."""
        state, loss = self._state, float(steps.loss[0])
        if run.epochs and steps.split == TRAIN and state["untried"]:
            state["first"] = first = loss if math.isnan(state["first"]) else state["first"]
            state["good"] = state["untried"] if loss - first <= _MOST_WORSENING * abs(first) else state["good"]
            state["untried"] = None

    def on_epoch_begin(self, run: Run) -> None:
        self.on_interval(run)

    def on_interval(self, run: Run) -> None:
        self._state["untried"] = run.step, run._engine.learned_state()
        self._state["good"] = self._state["good"] or self._state["untried"]

    def _recover(self, run: Run, error: NonFiniteLossError) -> bool:
        if self._state["used"] >= self.retries:
            error.add_note(f"fk.Rollback has gone back {self.retries} times already.")
            return False
        self._state |= {"used": self._state["used"] + 1, "untried": None}
        step, learned = self._state["good"]
        run._engine.set_learned_state(learned)
        run.scale_lr(self.factor)
        warn(f"{error} Going on from the weights of step {step}, at {self.factor:g} times the rate.")
        return True

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._state = {}

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state
