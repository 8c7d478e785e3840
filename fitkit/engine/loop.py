"""The training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fitkit.callbacks.base import Callback
from fitkit.data.batching import shuffled_order
from fitkit.engine.evaluation import Evaluator
from fitkit.engine.fusing import Call, Pipeline
from fitkit.engine.hooks import Hooks
from fitkit.engine.learner import Learner
from fitkit.engine.signals import SignalGuard
from fitkit.engine.tally import Tally, step_losses, unpack
from fitkit.errors import NonFiniteLossError, warn
from fitkit.events import TRAIN, Run, Steps, by_history_key
from fitkit.results import FitResult, Scores, TrainerState
from fitkit.schedules import Schedule

_DIVERGENCE_ADVICE = "Lower the rate, set grad_clip, scale the data, or look for a log, root or division at 0."


@dataclass(frozen=True)
class Plan:
    epochs: int
    schedule: Schedule
    shuffle_seed: int | None
    steps_per_call: int | None


class Fit:
    """One call of a fit method. It advances `state`, and leaves the module in step with it however it ends."""

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        validator: Evaluator | None,
        state: TrainerState,
        callbacks: Sequence[Callback],
    ) -> None:
        self.plan, self.learner, self.validator, self.state = plan, learner, validator, state
        self.recipe, self.batching = learner.split.recipe, learner.split.batching
        splits = {part.split.name: part.split.info(part.probe) for part in (learner, validator) if part}
        first, last = state.epoch + 1, state.epoch + plan.epochs
        self.run = Run(self.recipe.module, splits, first, last, epoch=state.epoch, step=state.step)
        self.control = self.run._control
        self.hooks = Hooks(callbacks, self.run)
        self.guard = SignalGuard()
        self.first_step = state.step
        self.diverged = self.warned_of_validation = False

    def execute(self) -> FitResult:
        self.learner.compile()
        if self.validator:
            self.validator.compile()
        pipeline = Pipeline(self.report_steps, self.plan.steps_per_call)
        with self.guard:
            try:
                self.hooks.begin("on_fit_begin")
                while self.state.epoch < self.run.epochs and not self.should_stop():
                    self.run_epoch(pipeline)
            except BaseException as error:
                self.control.fail(error)
            self.settle(pipeline)
            reason = None if self.state.epoch == self.run.epochs else self.control.interruption
            result = FitResult(self.run.history, reason, self.run.best_epoch, self.control.error)
            self.hooks.end("on_fit_end", result)
        if self.control.error is not None:
            raise self.control.error
        return result

    def run_epoch(self, pipeline: Pipeline) -> None:
        self.run.epoch = self.state.epoch + 1
        self.hooks.fire("on_epoch_begin")
        scores = {}
        for name in self.run.splits:
            if self.should_stop():
                return
            self.hooks.fire("on_split_begin", name)
            split_scores = self.train(pipeline) if name == TRAIN else self.validate()
            if split_scores is None:
                return
            scores[name] = split_scores
            self.hooks.fire("on_split_end", name, split_scores)
        rate = {} if np.isnan(self.last_rate) else {"lr": self.last_rate}
        self.state.epoch += 1
        self.hooks.fire("on_epoch_end", Scores(by_history_key(scores) | rate))

    def train(self, pipeline: Pipeline) -> Scores | None:
        rows, seed = len(self.learner.split.data), self.plan.shuffle_seed
        order = None if seed is None else shuffled_order(rows, seed, self.run.epoch)
        self.tally, self.batches_done = Tally(self.recipe.metrics), 0
        batch, step = 0, self.state.step
        while batch < self.batching.steps:
            if self.should_stop():
                return None
            if not self.learner.is_loaded:
                self.learner.load(step, self.settings(step, 1)[0])
            until_interval = self.hooks.steps_until_interval(step)
            most = int(min(pipeline.steps_per_call, self.learner.step.capacity, until_interval))
            indices = self.batching.indices(order, batch, most)
            if not self.learner.step.is_ready(indices.shape[1]):
                pipeline.drain()
                continue
            settings = self.settings(step, len(indices))
            pipeline.start_clock()
            with self.guard.shield():
                pipeline.add(self.learner.advance(indices, settings))
            batch, step = batch + len(indices), step + len(indices)
            if len(indices) == until_interval:
                self.synchronize(pipeline)
                self.hooks.fire_interval()
            else:
                pipeline.drain(leave=1)
        self.synchronize(pipeline)
        return self.tally.scores()

    def settings(self, step: int, count: int) -> np.ndarray:
        return self.recipe.optimizer.settings(self.plan.schedule, step - self.first_step, count)

    def validate(self) -> Scores | None:
        assert self.validator is not None
        evaluated = self.validator.run(lambda steps: self.hooks.fire("on_steps", steps), self.should_stop)
        if evaluated and not np.isfinite(evaluated.scores["loss"]) and not self.warned_of_validation:
            self.warned_of_validation = True
            warn(
                f"The validation loss is {evaluated.scores['loss']} in epoch {self.run.epoch}, though the training "
                "loss is finite. trainer.get_preds().losses shows the rows; look for labels or ids out of range."
            )
        return evaluated.scores if evaluated else None

    def report_steps(self, call: Call, packed: Any) -> None:
        """Tell the callbacks of a finished call, up to any step whose loss was not finite."""
        if self.diverged:
            return
        sums = unpack(self.learner.probe.sums, packed)
        losses, rates = step_losses(sums), call.settings[:, 0].astype(np.float32)
        self.diverged = not np.isfinite(losses).all()
        count = int(np.isfinite(losses).argmin()) if self.diverged else len(call)
        first = self.run.step + 1
        if self.diverged:
            message = f"The loss is {losses[count]} at step {first + count}, in epoch {self.run.epoch}."
            self.control.fail(NonFiniteLossError(f"{message} {_DIVERGENCE_ADVICE}", first + count))
        if count:
            self.tally = self.tally.plus(unpack(self.learner.probe.sums, packed[:count]) if self.diverged else sums)
            self.run.step += count
            self.batches_done += count
            self.last_rate, rows = float(str(rates[count - 1])), count * call.batch_size
            steps = Steps(TRAIN, first, losses[:count], rates[:count], rows, self.batches_done, self.tally.scores)
            self.hooks.fire("on_steps", steps)

    def synchronize(self, pipeline: Pipeline) -> None:
        """Bring the module and the counters up to date."""
        pipeline.drain()
        self.store()
        if self.control.error is not None:
            raise self.control.error

    def store(self) -> None:
        if not self.learner.is_loaded:
            return
        with self.guard.shield():
            step, reached = self.learner.store(), self.run.step
            self.run.step = self.state.step = self.state.step if step is None else step
        if step is None:
            if not self.diverged:
                self.control.fail(NonFiniteLossError(f"The weights are not finite after step {reached}.", reached))
            assert self.control.error is not None
            self.control.error.add_note(
                f"An update made the weights non-finite, so the module is back at step {self.state.step}, and the "
                f"optimizer's state starts anew.{'' if self.diverged else ' ' + _DIVERGENCE_ADVICE}"
            )

    def settle(self, pipeline: Pipeline) -> None:
        """After a stop or an error, account for the (at most two) calls in flight."""
        for action in (pipeline.drain, pipeline.drain, self.store):
            try:
                with self.guard.shield():
                    action()
            except BaseException as error:
                self.control.fail(error)

    def should_stop(self) -> bool:
        self.guard.deliver()
        return self.control.should_stop
