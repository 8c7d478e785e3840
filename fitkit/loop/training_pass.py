"""What the host learns of an epoch's training steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fitkit.base.scores import TRAIN
from fitkit.loop.hooks import Hooks
from fitkit.metrics.totals import Tally, step_losses, unpack
from fitkit.records.events import Run, Steps
from fitkit.records.usage import Meter
from fitkit.runtime.executor import Call
from fitkit.runtime.learner import Learner
from fitkit.step.update import GRAD_NORM


class Sent(NamedTuple):
    """Step number `step`, which is line `line` of `call`."""

    call: Call
    line: int
    step: int


class TrainingPass:
    """`last` is the last step with a finite loss, and `divergence` the one after it, if its loss was not finite."""

    def __init__(self, learner: Learner, run: Run, hooks: Hooks) -> None:
        self._learner, self._run, self._hooks = learner, run, hooks
        self.last: Sent | None = None
        self.divergence: tuple[Sent, float] | None = None
        self.begin()

    def begin(self, done: int = 0, totals: Any = None, last_rate: float = np.nan, rolled_back: bool = False) -> None:
        self.done, self.last_rate = done, last_rate
        # The scores of steps that blew up would swamp the epoch's, so they start again with the next step.
        self.rolled_back = rolled_back
        self.tally = Tally(self._learner.split.parts.objective.metrics_for(train=True), TRAIN, totals)
        self.meter = Meter(self._learner.split.parts.devices.memory_in_use)

    def get_state(self) -> dict[str, Any]:
        """The arguments with which `begin` goes on from here."""
        return {
            "done": self.done,
            "totals": self.tally.totals,
            "last_rate": self.last_rate,
            "rolled_back": self.rolled_back,
        }

    def report(self, call: Call, records: dict[str, np.ndarray]) -> None:
        """Tell the callbacks of a finished call, up to any step whose loss was not finite."""
        if self.divergence:
            return
        run, count, first = self._run, len(call), self._run.step + 1
        sums = unpack(self._learner.preflight.sums, records["sums"].reshape(-1, records["sums"].shape[-1]))
        lines, rates = len(sums["loss"]) // count, call.settings[:, 0].astype(np.float32)
        losses = records["loss"].astype(np.float32) if "loss" in records else step_losses(sums)
        if not np.isfinite(losses).all():
            count = int(np.isfinite(losses).argmin())
            self.divergence = Sent(call, count, first + count), losses[count]
            if count == 0:
                return
            sums = jax.tree.map(lambda array: array[: count * lines], sums)
        if self.rolled_back:
            self.tally = replace(self.tally, totals=None)
            self.rolled_back = False
        try:
            self.tally = self.tally.plus(sums)
        except Exception as error:  # The steps were taken all the same, and belong in the history.
            run._control.fail(error)
        run.step += count
        self.done, self.last = self.done + count, Sent(call, count - 1, run.step)
        self.last_rate = as_written(rates[count - 1])
        self._learner.split.source.mark_trained(call.block.position_after(count - 1))
        rows, norms = count * call.batch_size, None
        if self._learner.update.track_grad_norm:
            by_step = {"loss": sums["terms"][GRAD_NORM], "weight": sums["weight"]}
            norms = step_losses(jax.tree.map(lambda array: array.reshape(count, lines).sum(1), by_step))
        lazy: tuple[Callable[[], Any], ...] = (self.tally.scores, self.meter.add(rows))
        self._hooks.fire(
            "on_steps", Steps(TRAIN, first, losses[:count], rates[:count], rows, self.done, lazy[0], lazy[1], norms)
        )


def as_written(rate: np.float32) -> float:
    return float(str(rate))  # 0.001, not float32's 0.0010000000475
