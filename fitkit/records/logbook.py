"""What lies behind `run.log`: the checks of names and values, and the queue from which the callbacks hear of them."""

import numbers
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from fitkit.base.logged import LoggedValues, add_values
from fitkit.base.scores import ScoreValue

_RESERVED_NAMES = ("lr", "epoch", "step")


class Logged(NamedTuple):
    """One call of `run.log`, as `on_log` gets it.

    Attributes:
        step: The number of steps that were done at the call.
        values: Each name's float or text.
        hook: The hook that made the call, such as "on_interval". It is None for a call from another thread.
    """

    step: int
    values: Mapping[str, ScoreValue]
    hook: str | None


class _Caller(threading.local):
    """The callback and the hook that this thread is running, if any."""

    callback: object = None
    hook: str | None = None


class Logbook:
    """Takes the calls of `run.log` in one run, and holds them until the loop tells the callbacks.

    Args:
        score_names: The names of the run's scores, which no logged value may have.

    Attributes:
        directions: "min" or "max" for each name that a callback has declared in its `logs`.
    """

    def __init__(self, score_names: Collection[str]) -> None:
        self.directions: dict[str, str] = {}
        self._score_names = score_names
        self._owners: dict[str, object] = {}
        self._caller = _Caller()
        self._waiting: list[Logged] = []
        self._lock = threading.Lock()

    def declare(self, callbacks: Iterable[object]) -> None:
        """Read each callback's `logs`, and refuse a name that clashes or has no direction."""
        for callback in callbacks:
            for name, direction in _declared_by(callback).items():
                if direction not in ("min", "max"):
                    raise ValueError(
                        f"{type(callback).__name__}.logs gives {name!r} the direction {direction!r}, but it must be "
                        f'"min" or "max", as in logs = {{{name!r}: "max"}}.'
                    )
                self._check_name(name, callback, f"{type(callback).__name__}.logs declares")
                self._owners[name] = callback
                self.directions[name] = direction

    @contextmanager
    def calling(self, callback: object, hook: str) -> Iterator[None]:
        """Surround a call of a callback, to which any values that this thread logs meanwhile belong."""
        outer = self._caller.callback, self._caller.hook
        self._caller.callback, self._caller.hook = callback, hook
        try:
            yield
        finally:
            self._caller.callback, self._caller.hook = outer

    def add(self, history: LoggedValues, step: int, given: Mapping[str, object], *, is_resumed: bool) -> None:
        """Check one call's values, and put all or none of them into the run's `history` and the queue."""
        callback, hook = self._caller.callback, self._caller.hook
        if hook in ("on_log", "get_state"):
            raise ValueError(f"run.log() was called in {hook}, which only reads. Call it in another hook.")
        values = {}
        for name, value in given.items():
            self._check_name(name, callback, "run.log() was given")
            values[name] = _checked_value(name, value)
            if name in self.directions and isinstance(values[name], str):
                raise TypeError(
                    f"run.log() was given text for {name!r}, but `logs` declares it as a number to monitor. "
                    "Log a number, or log the text under another name."
                )
        is_in_the_checkpoint = is_resumed and hook in ("on_fit_begin", "set_state")
        if values and not is_in_the_checkpoint:
            with self._lock:
                if callback is not None:
                    self._owners |= dict.fromkeys(values, callback)
                add_values(history, step, values)
                self._waiting.append(Logged(step, values, hook))

    def get_state(self) -> list[tuple[Any, ...]]:
        """Return the calls that are waiting, as a checkpoint holds them."""
        with self._lock:
            return [tuple(call) for call in self._waiting]

    def set_state(self, history: LoggedValues, state: Iterable[tuple[Any, ...]]) -> None:
        """Put the calls that `get_state` returned back into the queue and the run's `history`."""
        self._waiting = [Logged(*call) for call in state]
        replace_last_calls(history, [], self._waiting)

    def take(self) -> list[Logged]:
        """Return the calls that are waiting, and empty the queue."""
        with self._lock:
            calls = self._waiting
            self._waiting = []
        return calls

    def _check_name(self, name: object, callback: object, subject: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{subject} the name {name!r}, but a name must be text that is not empty.")
        if name in _RESERVED_NAMES:
            raise ValueError(
                f"{subject} the name {name!r}, which clashes with the {name} that fitkit records itself. "
                "Leave it out, since each value is placed at run.step, or choose another name."
            )
        if name in self._score_names:
            raise ValueError(
                f"{subject} the name {name!r}, which clashes with one of this run's scores. "
                f"Choose another name, such as {'my_' + name!r}."
            )
        owner = self._owners.get(name, callback)
        if callback is not None and owner is not callback:
            raise ValueError(
                f"{subject} the name {name!r}, which clashes with that of another callback, a "
                f"{type(owner).__name__}. Their values would be mixed, so give each its own name."
            )


def agreed_calls(calls_by_process: list[list[Logged]]) -> list[Logged]:
    """Return one list of calls for all processes. Each name's values are those of the first process that logged it."""
    agreed = []
    taken: set[str] = set()
    for calls in calls_by_process:
        for call in calls:
            if values := {name: value for name, value in call.values.items() if name not in taken}:
                agreed.append(call._replace(values=values))
        taken.update(name for call in calls for name in call.values)
    return sorted(agreed, key=lambda call: call.step)


def replace_last_calls(history: LoggedValues, old: Iterable[Logged], new: Iterable[Logged]) -> None:
    """Take the values of the `old` calls off the end of a history, and append those of the `new` ones."""
    for call in old:
        for name in call.values:
            history[name].pop()
    for call in new:
        add_values(history, call.step, call.values)


def _declared_by(callback: object) -> Mapping[Any, str]:
    """Return a callback's `logs`, unless it keeps something else under that name, such as a list of its own records."""
    logs = getattr(callback, "logs", None)
    if isinstance(logs, Mapping) and all(isinstance(direction, str) for direction in logs.values()):
        return logs
    return {}


def _checked_value(name: str, value: Any) -> ScoreValue:
    """Return a value as a float or a plain string."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 and value.dtype.kind in "UcS":
        value = value.item()
    if isinstance(value, str):
        return str(value)
    shape = getattr(value, "shape", None)
    if isinstance(value, numbers.Real) or shape == ():
        with suppress(TypeError):
            return float(value)
    if shape:
        found = f"an array of shape {tuple(shape)}"
        fix = "Reduce it to one number, as with .mean(), or log each entry under its own name."
    elif value is None:
        found = "None"
        fix = "Leave the name out when there is nothing to log."
    else:
        found = f"a {type(value).__name__}"
        fix = "Log each number under its own name, or make text of it with str()."
    raise TypeError(f"run.log() was given {found} for {name!r}, but a value must be one real number or text. {fix}")
