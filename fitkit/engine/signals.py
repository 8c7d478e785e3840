"""Holding Ctrl-C back until the weights and the counters agree."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SignalGuard:
    """The first Ctrl-C waits for `deliver`; a second acts at once, except inside `shield`.

    Delivering calls the handler that was there before, so the program sees what it would have seen.
    Outside the main thread there are no signals, and this does nothing.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._held: list[int] = []
        self._shields = 0

    def __enter__(self) -> "SignalGuard":
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self.deliver()

    def _hold(self, number: int, frame: Any) -> None:
        self._held.append(number)
        if len(self._held) > 1 and not self._shields:
            self.deliver()

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def deliver(self) -> None:
        held, self._held = self._held, []
        for number in held:
            self._previous[number](number, None)

    @contextmanager
    def shield(self) -> Iterator[None]:
        """For the moments in which donated arrays have no successor yet."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
        if len(self._held) > 1 and not self._shields:
            self.deliver()
