"""Firing callbacks: the one place where their exceptions are met."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fitkit.callbacks.base import Callback
from fitkit.errors import TrainingError, warn
from fitkit.records.events import Run
from fitkit.records.results import Scores, set_error


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], run: Run, own_period: int | None = None) -> None:
        self._own_period = own_period
        self.callbacks = list({id(callback): callback for callback in callbacks}.values())
        self._begun: list[Callback] = []
        self._failed: list[Callback] = []
        self._doubted: set[str] = set()
        self._run = run

    def begin(self, hook: str) -> None:
        for callback in self.callbacks:
            self.call(callback, hook, self._run)
            self._begun.append(callback)
            has_interval = type(callback).on_interval is not Callback.on_interval
            if hook == "on_fit_begin" and has_interval and callback.every_steps is None:
                raise ValueError(
                    f"{type(callback).__name__} has on_interval but its every_steps is None, so the hook would "
                    "never run. Set every_steps to a number of steps."
                )

    def fire(self, hook: str, *arguments: Any) -> None:
        """If one callback raises, the others still get the event, so that a log misses nothing."""
        has_failed = False
        for callback in self._begun:
            if not any(callback is failed for failed in self._failed):
                try:
                    self.call(callback, hook, self._run, *arguments)
                except Exception as error:
                    has_failed = True
                    self._run._control.fail(error)
        if has_failed and self._run._control.error is not None:
            raise self._run._control.error

    def end_split(self, split: str, scores: Scores) -> None:
        """Warn once a run of each score that is undefined. A loss that is not finite explains all the others."""
        undefined = [name for name, value in scores.items() if isinstance(value, float) and math.isnan(value)]
        for name in undefined if math.isfinite(scores["loss"]) else ["loss"]:
            if name not in self._doubted:
                self._doubted.add(name)
                warn(
                    f"The loss on {split!r} is {scores[name]}. get_preds(data).losses shows the rows; look for "
                    "labels or ids out of range."
                    if name == "loss"
                    else f"The score {name!r} is undefined on {split!r}, so it is NaN and never the best. Common "
                    "causes: a class that does not occur or is never predicted, and constant or zero targets."
                )
        self.fire("on_split_end", split, scores)

    def steps_until_interval(self, step: int) -> float:
        periods = filter(None, [self._own_period, *(callback.every_steps for callback in self._begun)])
        return min((period - step % period for period in periods), default=math.inf)

    def has_interval_at(self, step: int) -> bool:
        """Return whether a validation or an `on_interval` hook is due after this step."""
        hooked = (callback for callback in self._begun if type(callback).on_interval is not Callback.on_interval)
        periods = [self._own_period, *(callback.every_steps for callback in hooked)]
        return any(period and step % period == 0 for period in periods)

    def fire_interval(self) -> None:
        for callback in self._begun:
            if callback.every_steps and self._run.step % callback.every_steps == 0:
                self.call(callback, "on_interval", self._run)

    def recover(self, error: TrainingError) -> bool:
        """Whether a callback has put a good state back."""
        return any(self.call(cb, "_recover", self._run, error) for cb in self._begun)

    def end(self, hook: str, result: Any) -> None:
        """Every callback that began gets to end, whatever the others raise."""
        for callback in self._begun:
            self.attempt(self.call, callback, hook, self._run, result)
            if self._run._control.error is not result.error:
                set_error(result, self._run._control.error)

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except BaseException as error:
            self._run._control.fail(error)

    def call(self, callback: Callback, hook: str, *arguments: Any) -> Any:
        try:
            return getattr(callback, hook)(*arguments)
        except Exception as error:
            if not isinstance(error, TrainingError):  # A metric that fails when read is not the reader's fault.
                self._failed.append(callback)
                error.add_note(f"Raised in {type(callback).__name__}.{hook}, at step {self._run.step}.")
            raise
