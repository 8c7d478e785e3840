"""The hooks that a fit fires."""

import inspect
from collections.abc import Iterable
from typing import Any

from fitkit.base.arguments import nearest_first, whole_number
from fitkit.errors import NonFiniteLossError
from fitkit.records.events import Run, Steps
from fitkit.records.results import Evaluation, FitResult, Scores


class Callback:
    """Override the hooks you need. Set up in `on_fit_begin`, so that the object can serve another fit.

    `run.module` is current in every hook but `on_steps`, and edits made to it there take effect.
    """

    every_steps: int | None = None
    is_observer = False  # Of several processes, it then runs in the first one only.
    _recalibrates = False  # A short fit then needs no warning about BatchNorm's statistics.
    _resume_settings: tuple[str, ...] = ()  # The attributes that must be the same to resume.

    def on_fit_begin(self, run: Run) -> None:
        """After the checks, before step 1."""

    def on_epoch_begin(self, run: Run) -> None:
        """Before the training pass of `run.epoch`."""

    def on_split_begin(self, run: Run, split: str) -> None:
        """Before a pass over "train", "valid" or a named set."""

    def on_steps(self, run: Run, steps: Steps) -> None:
        """Each step once, in order, in blocks, a little late. It does not make the device wait."""

    def on_interval(self, run: Run) -> None:
        """Exactly when `run.step` is a multiple of `every_steps`. The device waits for it."""

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        """After a whole pass; not after one that was cut short."""

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        """After validation. The keys are those of the history."""

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        """Last of all, also after a stop or an error."""

    def on_evaluate_begin(self, run: Run) -> None:
        """Before `evaluate` or `evaluate_all`, which then fire the split and step hooks for each set."""

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        """Last of all in an evaluation, also after a stop or an error."""

    def get_state(self) -> Any:
        """Return what a checkpoint must keep: numbers, strings and arrays, in lists, tuples and dicts."""

    def set_state(self, state: Any) -> None:
        """Take that back. It is called after `on_fit_begin` when a fit is resumed."""

    def _recover(self, run: Run, error: NonFiniteLossError) -> bool:
        """Put a good state back and return True, to carry on after a divergence."""
        return False


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def _meant_hook(name: str) -> str:
    """Translate the hooks of Keras, Lightning and the like."""
    end = "begin" if name.endswith(("begin", "start")) else "end"
    if "batch" in name or "step" in name:
        return "Use on_steps(run, steps) to read each step's loss, or on_interval(run) with every_steps. "
    if "valid" in name or "test" in name:
        return f"Use on_split_{end}. "
    if "epoch" in name or "train" in name:
        return f"Use on_{'epoch' if 'epoch' in name else 'fit'}_{end}. "
    return ""


def checked_callback(callback: Any) -> Callback:
    if not isinstance(callback, Callback):
        is_class = isinstance(callback, type) and issubclass(callback, Callback)
        fix = f"Pass an instance: {callback.__name__}(...)." if is_class else "Subclass fk.Callback."
        raise TypeError(f"A callback must be an fk.Callback object, but got {callback!r}. {fix}")
    owner = type(callback).__name__
    for name in dir(callback):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
            raise ValueError(
                f"{owner}.{name} is not a hook, so it would never run. {_meant_hook(name)}"
                f"The hooks are {nearest_first(name, _HOOKS)}."
            )
    for name in _HOOKS:
        expected = list(inspect.signature(getattr(Callback, name)).parameters)
        try:
            inspect.signature(getattr(callback, name)).bind(*expected[1:])
        except TypeError as error:
            raise TypeError(f"{owner}.{name} must take ({', '.join(expected)}): {error}.") from None
    if callback.every_steps is not None:
        whole_number(f"{owner}.every_steps", callback.every_steps)
    return callback


def checked_callbacks(callbacks: Any) -> list[Callback]:
    return [checked_callback(item) for item in (callbacks if isinstance(callbacks, Iterable) else [callbacks])]
