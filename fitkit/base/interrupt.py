"""Asking runs to end, from any thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupter:
    """Stops or fails the runs of every trainer that shares it. Thread-safe.

    A request reaches the runs that are under way, and none that begins later. Its outcome stays readable
    here until `reset`, or until a run begins while no other is under way.

    >>> interrupter = Interrupter()
    >>> interrupter.stop("out of time")
    >>> interrupter.should_stop, interrupter.interruption, interrupter.error
    (True, 'out of time', None)
    """

    def __init__(self) -> None:
        # Re-entrant, because a signal handler may call stop() in a thread that holds the lock.
        self._lock = threading.RLock()
        self._reason: str | None = None
        self._error: BaseException | None = None
        self._runs: list[Interrupter] = []

    def stop(self, reason: str = "stop requested") -> None:
        """Ask for a graceful end. The first reason is kept."""
        with self._lock:
            if self._reason is None:
                self._reason = str(reason)
            for run in self._runs:
                run.stop(reason)

    def fail(self, error: BaseException) -> None:
        """End by raising `error`. The first error wins, and later ones become its notes."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail() takes an exception, but got {error!r}. To stop gracefully, use stop().")
        with self._lock:
            for run in self._runs:
                run.fail(error)
            if self._error is None:
                self._error = error
            elif error is not self._error and not self._runs:
                lines = [f"Also failed: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
                if (note := "\n  ".join(lines)) not in getattr(self._error, "__notes__", ()):
                    self._error.add_note(note)

    def reset(self) -> None:
        """Forget the stop and the error. A run that has been told to end still ends."""
        with self._lock:
            self._reason = self._error = None

    @property
    def should_stop(self) -> bool:
        return self._reason is not None or self._error is not None

    @property
    def interruption(self) -> str | None:
        """The reason of the stop. None if there was none, or if there is an error."""
        with self._lock:
            return self._reason if self._error is None else None

    @property
    def error(self) -> BaseException | None:
        return self._error


@contextmanager
def interrupter_for_run(shared: Interrupter) -> Iterator[Interrupter]:
    """Give a run an interrupter of its own, which also gets every request made to `shared` while the run lasts.

    So one run's error or early stop ends no other. When the last run ends, `shared` takes over its outcome.
    """
    own = Interrupter()
    with shared._lock:
        if not shared._runs:
            shared.reset()
        shared._runs.append(own)
    try:
        yield own
    finally:
        with shared._lock:
            shared._runs.remove(own)
            if not shared._runs:
                shared._reason = shared._reason or own._reason
                shared._error = own._error or shared._error
