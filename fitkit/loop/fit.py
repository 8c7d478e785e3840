"""The training loop."""

import signal
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from fitkit.base.scores import TRAIN, VALID, by_history_key
from fitkit.callbacks.base import Callback
from fitkit.inference.evaluate import Evaluator
from fitkit.loop.divergence import ADVICE, divergence_error
from fitkit.loop.hooks import Hooks
from fitkit.loop.services import Services
from fitkit.loop.stop import SignalGuard
from fitkit.loop.training_pass import TrainingPass
from fitkit.parallel.consistency import agreed_stop
from fitkit.records.events import Run, Steps
from fitkit.records.results import FitResult, Scores, TrainerState, new_fit_result
from fitkit.runtime.executor import Pipeline
from fitkit.runtime.learner import Learner
from fitkit.schedules import Schedule


@dataclass(frozen=True)
class Plan:
    """A trial is expected to diverge, and needs neither advice nor a diagnosis."""

    epochs: int
    schedule: Schedule
    steps_per_call: int | None
    validate_every: int = 1
    validate_every_steps: int | None = None
    is_a_trial: bool = False


class Keeper(Protocol):
    """Saves and restores a fit. The loop calls it only after all hooks of a boundary have run."""

    def restore(self) -> None: ...
    def is_due(self) -> bool: ...
    def after_steps(self) -> None: ...
    def after_epoch(self, scores: Scores) -> None: ...
    def save_now(self) -> None: ...
    def finish(self) -> None: ...


class Fit:
    """One call of a fit method. It advances `state`, and leaves the module in step with it however it ends."""

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        validator: Evaluator | None,
        state: TrainerState,
        run: Run,
        callbacks: Sequence[Callback],
    ) -> None:
        self.plan, self.learner, self.validator, self.state, self.run = plan, learner, validator, state, run
        self.parts: list[Learner | Evaluator] = [learner, validator] if validator else [learner]
        run.splits = {part.split.name: part.split.info(part.preflight) for part in self.parts}
        run.first_epoch, run.epochs, run.first_step = state.epoch + 1, state.epoch + plan.epochs, state.step + 1
        run._engine = self.services = Services(learner)
        self.control, self.team = run._control, learner.split.parts.devices.team
        self.hooks = Hooks(callbacks, run, plan.validate_every_steps)
        self.training = TrainingPass(learner, run, self.hooks)
        self.pipeline = Pipeline(learner.split, self.training.report, plan.steps_per_call)
        self.keeper: Keeper | None = None
        # Where in the epoch we are: the split that has begun, if any, and the validation steps reported.
        self.split: str | None = None
        self.validated = 0
        self.has_gone_back = False

    def execute(self) -> FitResult:
        needs_notice = self.keeper or not self.team.is_alone
        self.guard = SignalGuard([signal.SIGINT, signal.SIGTERM] if needs_notice else [signal.SIGINT])
        if not self.is_over():
            if not (self.plan.is_a_trial or self.run.resumed):
                self.services.check_length(self.plan.epochs, self.hooks.callbacks)
            for part in self.parts:
                part.compile()
        with self.guard:
            try:
                self.hooks.begin("on_fit_begin")
                if self.keeper:
                    self.keeper.restore()
                while not self.is_over() and not self.should_stop():
                    self.run_epoch()
            except BaseException as error:
                # Where in the loop an orderly interrupt was answered tells the user nothing.
                self.control.fail(error.with_traceback(None) if error is self.guard.orderly_interrupt else error)
            self.settle()
            reason = None if self.state.epoch == self.run.epochs else self.control.interruption
            result = new_fit_result(
                self.run.history,
                self.run.model,
                self.run.definitions,
                stop_reason=reason,
                best_epoch=self.run.best_epoch,
                error=self.control.error,
            )
            self.hooks.end("on_fit_end", result)
        self.run._engine = None
        if self.control.error is not None:
            raise self.control.error
        return result

    def run_epoch(self) -> None:
        self.run.epoch = self.state.epoch + 1
        if self.split is None:
            self.training.begin()
            self.hooks.fire("on_epoch_begin")
            self.begin_split(TRAIN)
        if self.split == TRAIN and not self.train():
            return
        scores = {TRAIN: self.training.tally.scores()}
        if self.split == TRAIN:
            self.hooks.end_split(TRAIN, scores[TRAIN])
            if self.validator and (self.run.epoch % self.plan.validate_every == 0 or self.run.epoch == self.run.epochs):
                self.begin_split(VALID)
        if self.validator and self.split == VALID:
            if (evaluated := self.validator.run(self.report_validation, self.should_stop, self.validated)) is None:
                return
            scores[VALID] = evaluated.scores
            self.learn_length(VALID, self.validated)
            self.hooks.end_split(VALID, evaluated.scores)
        rate = {} if np.isnan(self.training.last_rate) else {"lr": self.training.last_rate}
        epoch_scores = Scores(by_history_key(scores) | rate)
        with self.guard.shield():
            self.state.epoch, self.split, self.validated = self.run.epoch, None, 0
        self.hooks.fire("on_epoch_end", epoch_scores)
        if self.keeper:
            self.keeper.after_epoch(epoch_scores)

    def train(self) -> bool:
        """Return whether the pass reached its end. If not, and no stop was asked for, it is to be taken up again."""
        learner, pipeline, step = self.learner, self.pipeline, self.state.step
        self.has_gone_back = False
        if self.run.is_mid_epoch and not self.validate_between_steps():
            return False
        with closing(learner.split.open(learner.preflight, self.run.epoch, self.training.done)) as feed:
            while (layout := feed.upcoming()) or not feed.is_over:
                if self.should_stop() or self.has_gone_back:
                    return False
                if not learner.is_loaded:
                    learner.load(step, self.settings(step, 1)[0])
                if layout is None or not learner.step.is_ready(layout):
                    pipeline.drain()
                    continue
                until_interval = self.hooks.steps_until_interval(step)
                block = feed.take(int(min(pipeline.steps_per_call, until_interval)), learner.step.capacity(layout))
                settings = self.settings(step, len(block))
                self.training.meter.start()
                pipeline.start_clock()
                with self.guard.shield():
                    pipeline.add(learner.advance(block, settings))
                step += len(block)
                pipeline.drain(leave=1)
                if self.is_pause_due(step, len(block) == until_interval) and not self.pause():
                    return False
        self.synchronize()
        if not self.has_gone_back:
            self.learn_length(TRAIN, self.training.done)
        return not self.has_gone_back

    def is_pause_due(self, step: int, is_at_an_interval: bool) -> bool:
        is_due = is_at_an_interval or self.training.divergence or (self.keeper and self.keeper.is_due())
        return self.team.any(f"step {step}, with the rate scaled by {self.run._rate_scale[0]:g}", is_due)

    def pause(self) -> bool:
        """Do what is due between two steps, and return whether the pass can go straight on."""
        self.pipeline.drain()
        if self.is_a_save_of_ruined_weights():
            return True
        self.synchronize()
        if self.has_gone_back:
            return False
        self.hooks.fire_interval()
        if self.plan.validate_every_steps and self.run.step % self.plan.validate_every_steps == 0:
            self.run.is_mid_epoch = True
            self.hooks.fire("on_split_begin", VALID)
            if not self.validate_between_steps():
                return False
        if self.keeper:
            self.keeper.after_steps()
        return True

    def is_a_save_of_ruined_weights(self) -> bool:
        """Such a save is left out. If it set off a rollback, the run would depend on when checkpoints were taken."""
        has_interval = self.team.any("a hook's interval", self.hooks.has_interval_at(self.run.step))
        if self.training.divergence or not self.learner.is_loaded or has_interval:
            return False
        return self.learner.step_if_sound() is None and self.learner.has_non_finite_weights

    def validate_between_steps(self) -> bool:
        assert self.validator is not None
        if evaluated := self.validator.run(should_stop=self.should_stop):
            self.hooks.end_split(VALID, evaluated.scores)
            self.run.is_mid_epoch = False
        return evaluated is not None

    def learn_length(self, split: str, steps: int) -> None:
        """A stream's first pass tells it."""
        self.run.splits = {**self.run.splits, split: replace(self.run.splits[split], steps=steps)}

    def begin_split(self, name: str) -> None:
        self.split = name
        self.hooks.fire("on_split_begin", name)

    def report_validation(self, steps: Steps) -> None:
        self.validated = steps.done
        self.hooks.fire("on_steps", steps)

    def settings(self, step: int, count: int) -> np.ndarray:
        optimizer, first = self.learner.split.parts.update.optimizer, step + 1 - self.run.first_step
        return optimizer.settings(self.plan.schedule, first, count, *self.run._rate_scale)

    def is_over(self) -> bool:
        return self.state.epoch == self.run.epochs or agreed_stop(self.team, self.run)[0]

    def should_stop(self) -> bool:
        should_stop, held = agreed_stop(self.team, self.run, self.guard.held)
        if not held:
            return should_stop
        if self.keeper:
            self.synchronize()
            self.keeper.save_now()
        try:
            self.guard.deliver(held)
        except BaseException as error:
            self.team.leave(error, is_orderly=True)
            raise
        return agreed_stop(self.team, self.run)[0]  # A handler of the user's own may have asked for a stop.

    def synchronize(self) -> None:
        """Bring the module and the counters up to date."""
        self.pipeline.drain()
        self.write_back()
        if self.control.error is not None:
            raise self.control.error

    def write_back(self) -> None:
        """Give the module the weights, if they are sound. After a divergence, go back or fail."""
        if not self.learner.is_loaded:
            return
        step, reached, error = self.learner.step_if_sound(), self.run.step, None
        if step is None or self.training.divergence:
            error = divergence_error(self.learner, self.training, self.run.epoch, explains=not self.plan.is_a_trial)
        with self.guard.shield():
            self.learner.store(is_sound=step is not None)
            if error and self.control.error is None and self.hooks.recover(error):
                self.training.rolled_back = True
                step, self.has_gone_back, self.training.divergence = reached, True, None
            elif error:
                error.args = (f"{error} {ADVICE}",)
                self.control.fail(error)
            self.run.step = self.state.step = self.state.step if step is None else step
        if step is None and self.control.error is not None:
            self.control.error.add_note(
                f"The newest weights were not usable, so the module is back at step {self.state.step}, and the "
                "optimizer's state starts anew."
            )

    def settle(self) -> None:
        """Account for the (at most two) calls in flight, whatever fails meanwhile, and save."""

        def shielded(action: Any) -> None:
            with self.guard.shield():
                action()

        for action in (self.pipeline.drain, self.pipeline.drain, self.write_back):
            self.hooks.attempt(shielded, action)
        if self.keeper:
            self.hooks.attempt(self.keeper.finish)
        for part in self.parts:
            self.hooks.attempt(part.split.source.close)
