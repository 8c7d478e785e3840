"""Holding Ctrl-C and SIGTERM back until the weights and the counters agree."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Terminated(BaseException):
    """Unwinds a fit on a signal whose own action is to end the process."""


class SignalGuard:
    """A signal waits for `deliver`; a second Ctrl-C acts at once, except inside `shield`.

    Delivering does what the handler that was there before would have done. Outside the main thread there are no
    signals, and this does nothing.
    """

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()
        self._previous: dict[int, Any] = {}
        self._held: list[int] = []
        self._shields = 0
        self._fatal: int | None = None
        self._is_unwinding = False
        self.orderly_interrupt: KeyboardInterrupt | None = None

    def __enter__(self) -> "SignalGuard":
        for number in self._numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        for number in [self._fatal] if self._fatal else self._held:
            signal.raise_signal(number)

    def _hold(self, number: int, frame: Any) -> None:
        self._held.append(number)
        self._deliver_if_urgent()

    def _deliver_if_urgent(self) -> None:
        if self._held.count(signal.SIGINT) + self._is_unwinding > 1 and not self._shields:
            self._deliver()

    @property
    def held(self) -> int:
        """A signal's number, or 0."""
        return max(self._held, default=0)

    def deliver(self, number: int) -> None:
        """`number` may be one that only another process got."""
        self._held = self._held or [number] * (number in self._previous)
        try:
            self._deliver()
        except KeyboardInterrupt as interrupt:
            self.orderly_interrupt = interrupt
            raise

    def _deliver(self) -> None:
        held, self._held, self._is_unwinding = self._held, [], True
        if fatal := [number for number in held if self._previous[number] == signal.SIG_DFL]:
            self._fatal = fatal[0]
            raise Terminated(signal.Signals(self._fatal).name)
        for number in held:
            self._previous[number](number, None)
        self._is_unwinding = False

    @contextmanager
    def shield(self) -> Iterator[None]:
        """For the moments in which donated arrays have no successor yet."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
        self._deliver_if_urgent()
