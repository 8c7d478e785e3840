"""The hooks that a fit fires, and the check that a user's callback can receive them."""

import inspect
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from fitkit.base.arguments import nearest_first, whole_number
from fitkit.base.keras_objects import CALLBACK_ADVICE, describe_keras_object, keras_class_of
from fitkit.errors import NonFiniteLossError
from fitkit.records.events import Run, Steps
from fitkit.records.logbook import Logged
from fitkit.records.results import Evaluation, FitResult, Scores


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    Set up in `on_fit_begin`, so that the object can serve another fit. `run.module` is up to date in every hook but
    `on_steps`, and edits made to it there take effect.

    >>> class StopAt(Callback):
    ...     def on_epoch_end(self, run, scores):
    ...         if scores["loss"] < 0.01:
    ...             run.stop("good enough", final=True)

    Attributes:
        every_steps: `on_interval` fires after each step whose number is a multiple of this.
        logs: The names that this callback gives to `run.log` and that may be monitored, each with "min" or "max" for
            the direction in which it improves.
        is_observer: Whether the callback only reports. It then runs in the first of several processes only, and may
            be added to or removed from a run that is resumed.
        resume_settings: The names of the attributes that must be unchanged for a run to resume. They count only if
            the callback has `get_state`.
        recalibrates_batch_norm: Whether the callback computes BatchNorm's statistics anew, so that a short fit needs
            no warning about them.
    """

    every_steps: int | None = None
    logs: Mapping[str, str] = MappingProxyType({})
    is_observer: bool = False
    resume_settings: tuple[str, ...] = ()
    recalibrates_batch_norm: bool = False

    def on_fit_begin(self, run: Run) -> None:
        """Called after the checks, before step 1."""

    def on_epoch_begin(self, run: Run) -> None:
        """Called before the training pass of `run.epoch`, or before the rest of it if an earlier fit began it."""

    def on_split_begin(self, run: Run, split: str) -> None:
        """Called before a pass over `split`, which is "train", "valid" or the name of a set."""

    def on_steps(self, run: Run, steps: Steps) -> None:
        """Called with each block of steps, in order, while the next block already runs on the device."""

    def on_interval(self, run: Run) -> None:
        """Called exactly when `run.step` is a multiple of `every_steps`. The device waits for it."""

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        """Called with the scores of a whole pass over `split`, and not after a pass that was cut short."""

    def on_validation(self, run: Run, scores: Scores) -> None:
        """Called once all validation sets have been scored, with their scores under the keys of the history.

        In a fit that is counted in steps, `scores` also has the training scores since the last call, and the hook
        fires even if there is no validation set.
        """

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        """Called after validation, with the epoch's scores under the keys of the history."""

    def on_log(self, run: Run, logged: Logged) -> None:
        """Called with the `step`, the `values` and the `hook` of each call of `run.log`, before the next save.

        A call from `on_fit_end` or `on_evaluate_end` may come after this callback's own end.
        """

    def on_divergence(self, run: Run, error: NonFiniteLossError) -> bool:
        """Called when the loss or the weights are not finite, with the error that the fit is about to raise.

        To go on instead, from the batch that failed, put a good state back with `run.restore` and return True.
        """
        return False

    def on_restore(self, run: Run) -> None:
        """Called after any callback's `run.restore`, even if that comes after this callback's `on_fit_end`."""

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        """Called last of all, also after a stop or an error."""

    def on_evaluate_begin(self, run: Run) -> None:
        """Called before `evaluate` or `evaluate_all`, which then fire the split and step hooks for each set."""

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        """Called last of all in an evaluation, also after a stop or an error."""

    def get_state(self) -> Any:
        """Return what a checkpoint must keep: numbers, strings and arrays, in lists, tuples and dicts."""

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` returned. When a fit is resumed, it is called after `on_fit_begin`."""


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def overrides(callback: Callback, method: str) -> bool:
    """Return whether the callback's class has its own version of this method."""
    return getattr(type(callback), method) is not getattr(Callback, method)


def is_users_own(callback: Callback) -> bool:
    """Return whether the callback's class is from outside fitkit."""
    return not type(callback).__module__.startswith("fitkit.")


def checked_callback(callback: object) -> Callback:
    """Return the callback, or raise if one of its hooks would never run or could not be called."""
    if isinstance(callback, type) and issubclass(callback, Callback):
        raise TypeError(
            f"A callback must be an fk.Callback object, but got {callback!r}. "
            f"Pass an instance: {callback.__name__}(...)."
        )
    if not isinstance(callback, Callback) and (keras_class := keras_class_of(callback)):
        advice = CALLBACK_ADVICE.get(keras_class, CALLBACK_ADVICE["LambdaCallback"])
        raise TypeError(f"{describe_keras_object('callback', callback)} {advice}")
    if not isinstance(callback, Callback):
        raise TypeError(f"A callback must be an fk.Callback object, but got {callback!r}. Subclass fk.Callback.")
    owner = type(callback).__name__
    for name in dir(callback):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
            raise ValueError(
                f"{owner}.{name} is not a hook, so it would never run. {_advice_for_foreign_hook(name)}"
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


def checked_callbacks(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    """Check each of several callbacks, or a single one, and return them as a list."""
    given = callbacks if isinstance(callbacks, Iterable) else [callbacks]
    return [checked_callback(callback) for callback in given]


def _advice_for_foreign_hook(name: str) -> str:
    """Name our hook for one of Keras, Lightning or the like."""
    side = "begin" if name.endswith(("begin", "start")) else "end"
    if "batch" in name or "step" in name:
        return "Use on_steps(run, steps) to read each step's loss, or on_interval(run) with every_steps. "
    if "valid" in name or "test" in name:
        return f"Use on_split_{side}. "
    if "epoch" in name:
        return f"Use on_epoch_{side}. "
    if "train" in name:
        return f"Use on_fit_{side}. "
    return ""
