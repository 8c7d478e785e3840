"""Asking runs to end, from any thread. Ctrl-C and SIGTERM are handled in `loop/signals.py`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupter:
    """Stops or fails the runs of every trainer that shares it. Thread-safe.

    A run is a fit or an evaluation. Pass one interrupter to several trainers, with `Trainer(interrupter=...)`, to
    end their runs together.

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
        # The own interrupter of each run that is under way. See `interrupter_for_run`.
        self._runs: list[Interrupter] = []

    def stop(self, reason: str = "stop requested") -> None:
        """Ask the runs under way to end gracefully, so that they return their results.

        Args:
            reason: The text that becomes each result's `stop_reason`. Of several reasons the first is kept.
        """
        with self._lock:
            if self._reason is None:
                self._reason = str(reason)
            for run in self._runs:
                run.stop(reason)

    def fail(self, error: BaseException) -> None:
        """Make the runs under way end by raising an exception.

        Args:
            error: The exception to raise. Of several errors the first wins, and the later ones become its notes.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"fail() takes an exception, but got {error!r}. To stop gracefully, use stop().")
        with self._lock:
            for run in self._runs:
                run.fail(error)
            if self._error is None:
                self._error = error
            elif error is not self._error and not self._runs:  # A run under way notes it on its own first error.
                _note_later_error(self._error, error)

    def reset(self) -> None:
        """Forget the stop and the error. A run that has been told to end still ends."""
        with self._lock:
            self._reason = None
            self._error = None

    @property
    def should_stop(self) -> bool:
        """Whether there has been a stop or an error."""
        return self._reason is not None or self._error is not None

    @property
    def interruption(self) -> str | None:
        """The reason for the stop. It is None if there was no stop, or if there is an error."""
        with self._lock:
            return self._reason if self._error is None else None

    @property
    def error(self) -> BaseException | None:
        """The first error, or None if there was none."""
        return self._error

    def __deepcopy__(self, memo: dict[int, object]) -> "Interrupter":
        """Return an interrupter with the same outcome, which no run under way hears."""
        twin = Interrupter()
        twin._reason = self._reason
        twin._error = self._error
        return twin


def _note_later_error(first: BaseException, later: BaseException) -> None:
    """Add a note about the later error, with its own notes, to the first one, unless that note is already there."""
    lines = [f"Also failed: {type(later).__name__}: {later}", *getattr(later, "__notes__", ())]
    note = "\n  ".join(lines)
    if note not in getattr(first, "__notes__", ()):
        first.add_note(note)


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
