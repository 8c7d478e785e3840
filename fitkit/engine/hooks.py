"""Firing callbacks: the one place where their exceptions are met."""

from collections.abc import Sequence
from typing import Any

from fitkit.callbacks.base import Callback
from fitkit.events import Run


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._waiting = list({id(callback): callback for callback in callbacks}.values())
        self._begun: list[Callback] = []
        self._failed: list[Callback] = []
        self._run = run

    def begin(self, hook: str) -> None:
        for callback in self._waiting:
            self._call(callback, hook)
            self._begun.append(callback)
            if callback.every_steps is None and type(callback).on_interval is not Callback.on_interval:
                raise ValueError(
                    f"{type(callback).__name__} has on_interval but its every_steps is None, so the hook would "
                    "never run. Set every_steps to a number of steps."
                )

    def fire(self, hook: str, *arguments: Any) -> None:
        """If one callback raises, the others still get the event, so that a log misses nothing."""
        failures = len(self._failed)
        for callback in self._begun:
            if not any(callback is failed for failed in self._failed):
                try:
                    self._call(callback, hook, *arguments)
                except Exception as error:
                    self._run._control.fail(error)
        if len(self._failed) > failures and self._run._control.error is not None:
            raise self._run._control.error

    def steps_until_interval(self, step: int) -> float:
        periods = [callback.every_steps for callback in self._begun if callback.every_steps]
        return min((period - step % period for period in periods), default=float("inf"))

    def fire_interval(self) -> None:
        for callback in self._begun:
            if callback.every_steps and self._run.step % callback.every_steps == 0:
                self._call(callback, "on_interval")

    def end(self, hook: str, result: Any) -> None:
        """Every callback that began gets to end, whatever the others raise."""
        for callback in self._begun:
            try:
                self._call(callback, hook, result)
            except BaseException as error:
                self._run._control.fail(error)

    def _call(self, callback: Callback, hook: str, *arguments: Any) -> None:
        try:
            getattr(callback, hook)(self._run, *arguments)
        except Exception as error:
            self._failed.append(callback)
            error.add_note(f"Raised in {type(callback).__name__}.{hook}, at step {self._run.step}.")
            raise
