"""The training program's end of the dashboard: it starts the child process, and talks to it without ever waiting."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from fitkit.dashboard.terminal import TerminalRedirect

_MAX_QUEUED_LINES = 2000
_SECONDS_TO_CLOSE = 5

# The child must import this very copy of fitkit, and none of the user's files, which may share a name with any module.
# So it runs with -P, and the folder that holds fitkit, its last argument, is on its path for that one import.
_FOLDER_HOLDING_FITKIT = Path(__file__).parents[2]
_CHILD_SCRIPT = """\
import sys
sys.path.insert(0, sys.argv.pop())
import fitkit
del sys.path[0]
from fitkit.dashboard.attached import main
main(*map(int, sys.argv[1:]))
"""

_terminal_lock = threading.Lock()


class DashboardProcess:
    """A child process that shows the dashboard on this program's terminal. Make one with `start`.

    Attributes:
        has_ended: Set once the child has exited and the program has its terminal back.
        was_left_by_user: Whether the user chose to leave the screen.
    """

    @classmethod
    def start(cls, on_command: Callable[[str], None]) -> "DashboardProcess | None":
        """Start the child, or return None if another dashboard has the terminal.

        Args:
            on_command: Called in another thread with "stop" or "kill", when the user asks for that.
        """
        if not _terminal_lock.acquire(blocking=False):
            return None
        return cls(on_command)

    def __init__(self, on_command: Callable[[str], None]) -> None:
        self.has_ended = threading.Event()
        self.was_left_by_user = False
        self._on_command = on_command
        self._redirect = TerminalRedirect()
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None ends the thread that sends.
        self._channel, child_channel = socket.socketpair()
        # The child inherits the mask, so a Ctrl-C while it starts reaches only the program.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._child = self._spawn(child_channel)
            self._threads = [
                threading.Thread(target=target, name="fitkit-dashboard", daemon=True)
                for target in (self._send_queued_lines, self._receive_commands)
            ]
            for thread in self._threads:
                thread.start()
        except BaseException:
            self._release_terminal(reset_screen=False)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            child_channel.close()

    def send(self, line: str, *, may_drop: bool = False) -> None:
        """Queue a line of JSON for the child. With `may_drop`, it is dropped if the child has fallen far behind."""
        if self.has_ended.is_set():
            return
        if may_drop and self._outbox.qsize() > _MAX_QUEUED_LINES:
            return
        self._outbox.put(line)

    def wait_for_user(self) -> None:
        """Tell the user that the run is done, and wait until they leave the screen."""
        self.send('{"event":"linger"}\n')
        self.has_ended.wait()

    def close(self) -> None:
        """End the child, by force if it does not respond, and wait until the program has its terminal back."""
        self.send('{"event":"close"}\n')
        try:
            self.has_ended.wait(_SECONDS_TO_CLOSE)
        finally:
            self._child.kill()
            for thread in self._threads:
                thread.join()

    def _spawn(self, child_channel: socket.socket) -> subprocess.Popen[bytes]:
        channel = child_channel.fileno()
        output = self._redirect.output_descriptor
        screen = self._redirect.screen_descriptor
        arguments = [str(channel), str(output), str(os.getpid()), str(_FOLDER_HOLDING_FITKIT)]
        command = [sys.executable, "-P", "-c", _CHILD_SCRIPT, *arguments]
        return subprocess.Popen(command, stdout=screen, stderr=screen, pass_fds=(channel, output))

    def _send_queued_lines(self) -> None:
        no_sigpipe = getattr(socket, "MSG_NOSIGNAL", 0)
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                self._channel.sendall(line.encode(), no_sigpipe)

    def _receive_commands(self) -> None:
        """Pass on the user's commands until the child exits, and then take the terminal back."""
        try:
            with contextlib.suppress(OSError), self._channel.makefile() as lines:
                for line in lines:
                    command = line.strip()
                    if command == "leave":
                        self.was_left_by_user = True
                    else:
                        self._on_command(command)
        finally:
            self._outbox.put(None)
            was_killed = self._child.wait() < 0
            self._release_terminal(reset_screen=was_killed)

    def _release_terminal(self, *, reset_screen: bool) -> None:
        try:
            self._redirect.restore(reset_screen=reset_screen)
            self._channel.close()
        finally:
            _terminal_lock.release()
            self.has_ended.set()
