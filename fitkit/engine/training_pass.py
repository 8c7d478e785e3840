"""What the host learns of an epoch's training steps."""

from typing import Any

import numpy as np

from fitkit.engine.fusing import Call
from fitkit.engine.hooks import Hooks
from fitkit.engine.learner import Learner
from fitkit.engine.placement import device_memory_in_use
from fitkit.engine.tally import Tally, step_losses, unpack
from fitkit.errors import NonFiniteLossError
from fitkit.events import Run, Steps
from fitkit.scoring import TRAIN
from fitkit.usage import Meter

ADVICE = "Lower the rate, set grad_clip, scale the data, or look for a log, root or division at 0."


class TrainingPass:
    def __init__(self, learner: Learner, run: Run, hooks: Hooks) -> None:
        self._learner, self._run, self._hooks = learner, run, hooks
        self.diverged = False
        self.begin()

    def begin(self, done: int = 0, totals: Any = None, last_rate: float = np.nan) -> None:
        self.done, self.last_rate = done, last_rate
        self.tally = Tally(self._learner.split.recipe.metrics_for(train=True), TRAIN, totals)
        self.meter = Meter(device_memory_in_use)

    def get_state(self) -> dict[str, Any]:
        """The arguments with which `begin` goes on from here."""
        return {"done": self.done, "totals": self.tally.totals, "last_rate": self.last_rate}

    def report(self, call: Call, packed: np.ndarray) -> None:
        """Tell the callbacks of a finished call, up to any step whose loss was not finite."""
        if self.diverged:
            return
        run, layout = self._run, self._learner.probe.sums
        sums, rates = unpack(layout, packed), call.settings[:, 0].astype(np.float32)
        losses, count, first = step_losses(sums), len(call), run.step + 1
        if not np.isfinite(losses).all():
            self.diverged, count = True, int(np.isfinite(losses).argmin())
            message = f"The loss is {losses[count]} at step {first + count}, in epoch {run.epoch}. {ADVICE}"
            run._control.fail(NonFiniteLossError(message, first + count))
            if count == 0:
                return
            sums = unpack(layout, packed[:count])
        try:
            self.tally = self.tally.plus(sums)
        except Exception as error:  # The steps were taken all the same, and belong in the history.
            run._control.fail(error)
        run.step += count
        self.done += count
        self.last_rate = float(str(rates[count - 1]))  # 0.001, not float32's 0.0010000000475
        rows = count * call.batch_size
        steps = Steps(
            TRAIN, first, losses[:count], rates[:count], rows, self.done, self.tally.scores, self.meter.add(rows)
        )
        self._hooks.fire("on_steps", steps)
