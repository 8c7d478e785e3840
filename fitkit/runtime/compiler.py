"""Threads that compile while the caller traces the next program, or trains."""

import contextlib
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Compiler:
    """Runs jobs in order, on threads that end when there is nothing to do.

    XLA spreads one compilation over the cores, so on two cores a second thread saves no time and costs 100 MB.
    """

    def __init__(self) -> None:
        self._idle = min(4, max(1, (os.cpu_count() or 1) // 2))
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._idle:
                threading.Thread(target=self._work, name="fitkit-compile").start()
                self._idle -= 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._idle += 1
                    return
                job, future = self._jobs.popleft()
            try:
                result = job()
                _return_freed_memory()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)


def _return_freed_memory() -> None:
    """glibc would keep the compiler's freed memory for this thread, where training cannot use it."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)
