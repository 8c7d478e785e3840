"""Firing the hooks of callbacks. This is the one place where their exceptions are caught."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fitkit.callbacks.base import Callback, overrides
from fitkit.errors import NonFiniteLossError, TrainingError, warn
from fitkit.loop.controls import Stopper
from fitkit.parallel.team import Team
from fitkit.records.events import Run, set_logbook, show_compiling
from fitkit.records.logbook import Logbook, Logged, agreed_calls, replace_last_calls
from fitkit.records.results import Evaluation, FitResult, Scores, set_error


class Hooks:
    """The callbacks of one fit or evaluation.

    Attributes:
        callbacks: In the order in which they are called. One that was given twice is here once.
        logbook: The calls of `run.log` that the callbacks have yet to hear of.
    """

    def __init__(self, callbacks: Sequence[Callback], run: Run, stopper: Stopper) -> None:
        self.callbacks = list({id(callback): callback for callback in callbacks}.values())
        self._run = run
        self._stopper = stopper
        self._begun: list[Callback] = []
        self._failed_ids: set[int] = set()
        self._warned_scores: set[str] = set()
        self.logbook = Logbook({*run.scores, *run.definitions})
        self._is_accepted = False
        set_logbook(run, self.logbook)

    def declare_logs(self, team: Team) -> None:
        """Check the callbacks' `logs`, and put them in the run. All processes must call it together."""
        self.logbook.declare(self.callbacks)
        # Only the first process has the observers, and the others may monitor what those log.
        self._run.logs = team.from_leader("the names that callbacks log", self.logbook.directions)

    def accept(self) -> None:
        """Note that every callback has begun. The values of a run that is refused before this reach none of them."""
        self._is_accepted = True

    def begin(self, hook: str, more: Sequence[Callback] = ()) -> None:
        """Fire a run's first hook for each callback that has yet to begin. Those in `more` join the others."""
        self.callbacks += more
        for callback in self.callbacks[len(self._begun) :]:
            self.call(callback, hook, self._run)
            self._begun.append(callback)
            if hook == "on_fit_begin" and overrides(callback, "on_interval") and callback.every_steps is None:
                raise ValueError(
                    f"{type(callback).__name__} has on_interval but its every_steps is None, so the hook would "
                    "never run. Set every_steps to a number of steps."
                )

    def fire(self, hook: str, *arguments: object) -> None:
        """Call a hook of each callback. If one raises, the others still get the event, so that a log misses nothing."""
        has_failed = False
        for callback in self._begun:
            if id(callback) in self._failed_ids:
                continue
            try:
                self.call(callback, hook, self._run, *arguments)
            except Exception as error:
                has_failed = True
                self._stopper.fail(error)
        if has_failed:
            self._stopper.raise_any_error()

    def fire_logged(self, team: Team | None = None) -> list[Logged]:
        """Tell the callbacks of the calls of `run.log` since the last time, and return those.

        With a `team`, all processes must call it together, and all then have the same values.
        """
        if not self._is_accepted:
            return []
        calls = self.logbook.take()
        if team is not None and not team.is_alone and team.any("logged values", calls):
            shared = team.share("logged values", [tuple(call) for call in calls])
            agreed = agreed_calls([[Logged._make(call) for call in own] for own in shared])
            replace_last_calls(self._run.history.logged, calls, agreed)
            calls = agreed
        for call in calls:
            self.fire("on_log", call)
        return calls

    def show_compiling(self) -> None:
        show_compiling(self._run)

    def end_split(self, split: str, scores: Scores) -> None:
        self._warn_of_undefined_scores(split, scores)
        self.fire("on_split_end", split, scores)

    def intervals(self) -> list[int]:
        """Return the numbers of steps at whose multiples a callback wants training to pause."""
        return [callback.every_steps for callback in self._begun if callback.every_steps]

    def has_interval_hook_due(self) -> bool:
        return any(overrides(callback, "on_interval") and self._is_due(callback) for callback in self._begun)

    def fire_interval(self) -> None:
        for callback in self._begun:
            if self._is_due(callback):
                self.call(callback, "on_interval", self._run)

    def fire_restore(self) -> None:
        """Tell of `run.restore`. It may be called from `on_fit_end`, so callbacks that have ended hear of it too."""
        for callback in self._begun:
            self.call(callback, "on_restore", self._run)

    def offer_recovery(self, error: NonFiniteLossError) -> bool:
        """Let the callbacks answer a divergence in turn, and return whether one has put a good state back."""
        try:
            return any(self.call(callback, "on_divergence", self._run, error) for callback in self._begun)
        except Exception as failure:  # It is raised later, once the counters agree with the module.
            self._stopper.fail(failure)
            return False

    def end(self, hook: str, result: FitResult | Evaluation) -> None:
        """Fire a run's last hook. Every callback that began gets to end, whatever the others raise."""
        self._stopper.attempt(self.fire_logged)
        for callback in self._begun:
            self._stopper.attempt(functools.partial(self.call, callback, hook, self._run, result))
            self._stopper.attempt(self.fire_logged)
            if self._stopper.error is not result.error:
                set_error(result, self._stopper.error)
        set_logbook(self._run, None)

    def call(self, callback: Callback, method: str, *arguments: object) -> Any:
        """Call one callback. If it raises, it gets no further events but the last."""
        try:
            with self.logbook.calling(callback, method):
                return getattr(callback, method)(*arguments)
        except Exception as error:
            if not isinstance(error, TrainingError):  # A metric that fails when read is not the reader's fault.
                self._failed_ids.add(id(callback))
                error.add_note(f"Raised in {type(callback).__name__}.{method}, at step {self._run.step}.")
            raise

    def _is_due(self, callback: Callback) -> bool:
        period = callback.every_steps
        return self._run.step % period == 0 if period else False

    def _warn_of_undefined_scores(self, split: str, scores: Scores) -> None:
        """Warn of each score once in a run. A loss that is not finite explains all the others."""
        if math.isfinite(scores["loss"]):
            messages = {
                name: f"The score {name!r} is undefined on {split!r}, so it is NaN and never the best. Common "
                "causes: a class that does not occur or is never predicted, and constant or zero targets."
                for name, value in scores.items()
                if isinstance(value, float) and math.isnan(value)
            }
        else:
            messages = {
                "loss": f"The loss on {split!r} is {scores['loss']}. get_preds(data).losses shows the rows; look for "
                "labels or ids out of range."
            }
        for name, message in messages.items():
            if name not in self._warned_scores:
                self._warned_scores.add(name)
                warn(message)
