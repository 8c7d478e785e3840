"""What happens at Ctrl-C and SIGTERM: they are held back until the weights and the counters agree.

The loop sees a held signal between two calls to the device. It then writes the weights back, saves a checkpoint if
there is a directory, and calls `SignalGuard.deliver`, which does what the signal would have done. A second Ctrl-C does
not wait for any of that.
"""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from fitkit.callbacks.supervisor import Stopped, current_supervisor

Handler = Callable[[int, FrameType | None], object] | int | None


class Terminated(BaseException):
    """Unwinds a fit on a signal whose own action is to end the process."""


class SignalGuard:
    """Holds signals back. Python delivers them to the main thread only, so in any other it holds none.

    A supervisor that calls the thread's work off counts as a held Ctrl-C, in any thread.

    Attributes:
        orderly_interrupt: The KeyboardInterrupt that `deliver` raised, as opposed to one from a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.orderly_interrupt: KeyboardInterrupt | None = None
        self._previous_handlers: dict[int, Handler] = {}
        self._held: list[int] = []
        self._open_shields = 0
        self._fatal_signal: int | None = None
        self._is_unwinding = False
        self._supervisor = current_supervisor()

    @contextmanager
    def holding(self, numbers: Sequence[int]) -> Iterator[None]:
        """Hold these signals back. On leaving, raise again any that is still held or that must end the process."""
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous_handlers[number] = signal.signal(number, self._hold)
        try:
            yield
        finally:
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)
            for number in [self._fatal_signal] if self._fatal_signal else self._held:
                signal.raise_signal(number)

    @property
    def held_signal(self) -> int:
        """The number of a signal that is waiting, or 0."""
        return max(self._held, default=signal.SIGINT if self._supervisor.is_stopping else 0)

    def deliver(self, number: int) -> None:
        """Do what the held signals would have done. If none is held here, `number` is one that another process got."""
        if self._supervisor.is_stopping:
            raise Stopped
        if not self._held and number in self._previous_handlers:
            self._held = [number]
        try:
            self._call_previous_handlers()
        except KeyboardInterrupt as interrupt:
            self.orderly_interrupt = interrupt
            raise

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Hold back even a second Ctrl-C, for the moments in which donated arrays have no successor yet."""
        self._open_shields += 1
        try:
            yield
        finally:
            self._open_shields -= 1
        self._deliver_if_urgent()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held.append(number)
        self._deliver_if_urgent()

    def _deliver_if_urgent(self) -> None:
        presses = self._held.count(signal.SIGINT)
        is_second_press = presses > 1 or (presses == 1 and self._is_unwinding)
        if is_second_press and not self._open_shields:
            self._call_previous_handlers()

    def _call_previous_handlers(self) -> None:
        held = self._held
        self._held = []
        self._is_unwinding = True
        for number in held:
            if self._previous_handlers[number] == signal.SIG_DFL:
                self._fatal_signal = number
                raise Terminated(signal.Signals(number).name)
        for number in held:
            if callable(handler := self._previous_handlers[number]):
                handler(number, None)
        self._is_unwinding = False
