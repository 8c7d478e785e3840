"""Asking a run to end, from any thread."""

import threading


class Interrupter:
    """Holds the first stop or error of a run. Thread-safe."""

    def __init__(self) -> None:
        # Re-entrant, because a signal handler may call stop() in a thread that holds the lock.
        self._lock = threading.RLock()
        self._reason: str | None = None
        self._error: BaseException | None = None

    def stop(self, reason: str = "stop requested") -> None:
        """Ask for a graceful end. The first reason is kept."""
        with self._lock:
            if self._reason is None:
                self._reason = str(reason)

    def fail(self, error: BaseException) -> None:
        """End the run by raising `error`. The first error wins, and later ones become its notes."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail() takes an exception, but got {error!r}. To stop gracefully, use stop().")
        with self._lock:
            if self._error is None:
                self._error = error
            elif error is not self._error:
                lines = [f"Also failed: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
                if (note := "\n  ".join(lines)) not in getattr(self._error, "__notes__", ()):
                    self._error.add_note(note)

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
