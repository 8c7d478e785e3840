"""The training program's end of the dashboard: starting its process, and talking to it without ever waiting."""

import contextlib
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from os import getpid
from pathlib import Path

from fitkit.dashboard.terminal import Loan

_MOST_WAITING = 2000
_SECONDS_TO_CLOSE = 5
# The child finds this very copy of fitkit, and not the user's files, which may share a name with any module.
_START = """import sys
sys.path.insert(0, sys.argv.pop()); import fitkit; del sys.path[0]
from fitkit.dashboard.attached import main; main(*map(int, sys.argv[1:]))"""

_terminal_is_lent = threading.Lock()


class DashboardProcess:
    """`obey` is called, in another thread, with "stop" or "kill"."""

    @classmethod
    def start(cls, obey: Callable[[str], None]) -> "DashboardProcess | None":
        """Return None if another dashboard has the terminal."""
        return cls(obey) if _terminal_is_lent.acquire(blocking=False) else None

    def __init__(self, obey: Callable[[str], None]) -> None:
        self._obey, self._loan = obey, Loan()
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._channel, theirs = socket.socketpair()
        self.has_ended, self.was_left = threading.Event(), False
        shared, screen = (theirs.fileno(), self._loan.output), self._loan.screen
        command = [sys.executable, "-P", "-c", _START, *map(str, (*shared, getpid(), Path(__file__).parents[2]))]
        # The child inherits the mask, so a Ctrl-C while it starts is the program's alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._child = subprocess.Popen(command, stdout=screen, stderr=screen, pass_fds=shared)
            self._threads = [
                threading.Thread(target=job, name="fitkit-dashboard", daemon=True)
                for job in (self._write, self._listen)
            ]
            for thread in self._threads:
                thread.start()
        except BaseException:
            self._give_back(is_tidy=True)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def send(self, line: str, *, may_drop: bool = False) -> None:
        if not self.has_ended.is_set() and not (may_drop and self._waiting.qsize() > _MOST_WAITING):
            self._waiting.put(line)

    def close(self) -> None:
        self.send('{"event":"close"}\n')
        try:
            self.has_ended.wait(_SECONDS_TO_CLOSE)
        finally:
            self._child.kill()
            for thread in self._threads:
                thread.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (line := self._waiting.get()) is not None:
                self._channel.sendall(line.encode(), getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError), self._channel.makefile() as commands:
                for command in map(str.strip, commands):
                    self.was_left |= command == "leave"
                    if command != "leave":
                        self._obey(command)
        finally:
            self._waiting.put(None)
            self._give_back(is_tidy=self._child.wait() >= 0)

    def _give_back(self, *, is_tidy: bool) -> None:
        try:
            self._loan.end(is_tidy=is_tidy)
            self._channel.close()
        finally:
            _terminal_is_lent.release()
            self.has_ended.set()
