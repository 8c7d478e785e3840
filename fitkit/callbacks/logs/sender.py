"""A background thread that delivers to a service which may be down or slow."""

import math
import threading
import time
from collections.abc import Callable

BATCH_SECONDS = 5.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 15.0
GIVE_UP_SECONDS = 3600.0


class BackgroundSender:
    """Call `send_next` in a daemon thread for as long as `has_unsent()` is true, and retry when it raises.

    The thread ends when nothing is left, or when it still fails `GIVE_UP_SECONDS` after the last `notify`.
    The next `notify` starts a new one.

    Args:
        send_next: Sends one batch. It returns whether to go on at once, rather than let another batch collect.
        has_unsent: Returns whether anything is left to send. It must not block.
        stall_seconds: A call of `send_next` that lasts longer than this counts as a problem.
    """

    def __init__(self, send_next: Callable[[], bool], has_unsent: Callable[[], bool], stall_seconds: float) -> None:
        self._send_next = send_next
        self._has_unsent = has_unsent
        self._stall_seconds = stall_seconds
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_urgent = False
        self._is_cancelled = False
        self._notified_at = 0.0
        self._attempt_began: float | None = None
        self._failed_attempt_began = -math.inf
        self._failure: str | None = None

    @property
    def problem(self) -> str | None:
        """Why sending is held up, or has been since `forget_problem`. It is None if all is well."""
        if self._failure is None and self._is_stalled():
            return f"a request has had no answer for {self._stall_seconds:g} s"
        return self._failure

    def forget_problem(self) -> None:
        self._failure = None

    def notify(self) -> None:
        """Say that there is more to send. This never waits for the service."""
        with self._changed:
            self._notified_at = time.monotonic()
            if self._thread is None and not self._is_cancelled:
                self._thread = threading.Thread(target=self._work, name="fitkit-sender", daemon=True)
                self._thread.start()

    def flush(self, *, timeout: float = math.inf, until: Callable[[], bool] = lambda: False) -> None:
        """Send at once, and wait until all is sent, a new attempt fails, one stalls, or `until()` is true."""
        began = time.monotonic()
        with self._changed:
            self._is_urgent = True
            self.notify()
            self._changed.notify_all()
            while self._thread is not None and not until():
                has_failed = self._failed_attempt_began >= began
                if has_failed or self._is_stalled() or time.monotonic() - began >= timeout:
                    return
                self._changed.wait(0.05)

    def cancel(self) -> None:
        """Make no further attempt. One that is under way goes on."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()

    def join(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def _is_stalled(self) -> bool:
        began = self._attempt_began
        return began is not None and time.monotonic() - began > self._stall_seconds

    def _work(self) -> None:
        pause = BATCH_SECONDS
        retry_pause = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                if self._has_unsent():
                    self._changed.wait_for(lambda: self._is_urgent or self._is_cancelled, pause)
                self._is_urgent = False
                is_failing = retry_pause > FIRST_RETRY_SECONDS
                has_given_up = is_failing and time.monotonic() - self._notified_at > GIVE_UP_SECONDS
                if self._is_cancelled or has_given_up or not self._has_unsent():
                    self._thread = None
                    self._changed.notify_all()
                    return
                began = time.monotonic()
                self._attempt_began = began
            try:
                is_more_due = self._send_next()
            except Exception as error:
                self._failure = str(error) or type(error).__name__
                self._failed_attempt_began = began
                pause = retry_pause
                retry_pause = min(2 * retry_pause, LONGEST_RETRY_SECONDS)
            else:
                pause = 0 if is_more_due else BATCH_SECONDS
                retry_pause = FIRST_RETRY_SECONDS
            with self._changed:
                self._attempt_began = None
                self._changed.notify_all()
