"""A program in a real pseudo-terminal, with a screen to read and keys to press."""

import contextlib
import os
import pty
import select
import signal
import sys
import termios
import time

import pyte
from helpers import python


class Terminal:
    def __init__(self, script, *arguments, size=(24, 80), interpreter=sys.executable, **variables):
        self._ours, self._theirs = pty.openpty()
        termios.tcsetwinsize(self._theirs, size)
        self._modes, self.raw = termios.tcgetattr(self._theirs), b""
        self.screen = pyte.Screen(size[1], size[0])
        self._stream = pyte.ByteStream(self.screen)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        variables = {"TERM": "xterm-256color", "COLORTERM": "truecolor", **variables}
        # The shell stays the session's leader, as in a real terminal, so the program's death hangs nothing up.
        steps = 'exec <>"$0"; trap : INT; env -u COLUMNS -u LINES "$@"; echo "exit code $?"; sleep 600'
        shell = ["sh", "-c", steps, os.ttyname(self._theirs)]
        prefix = [*shell, *(f"{name}={value}" for name, value in variables.items())]
        self.shell = python(script, *arguments, prefix=prefix, interpreter=interpreter, start_new_session=True, **ends)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.wait()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    @property
    def afterwards(self):
        """What was printed since the screen was given back."""
        return self.raw.rpartition(b"\x1b[?1049l")[2].decode()

    def read(self, seconds=0.1):
        deadline = time.monotonic() + seconds
        while select.select([self._ours], [], [], max(0, deadline - time.monotonic()))[0]:
            self.raw += (chunk := os.read(self._ours, 1 << 16))
            self._stream.feed(chunk)
            if time.monotonic() > deadline:
                break

    def until(self, condition):
        deadline = time.monotonic() + 40
        while not (condition in self.text if isinstance(condition, str) else condition()):
            assert time.monotonic() < deadline, f"no {condition!r} in\n{self.text}"
            self.read()

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def resize(self, lines, columns):
        self.screen.resize(lines, columns)
        termios.tcsetwinsize(self._theirs, (lines, columns))

    def exit_code(self):
        """Wait for the end, and check that the terminal is as it was."""
        self.until(lambda: b"exit code" in self.raw and self.is_restored())
        return int(self.raw.rpartition(b"exit code")[2].split()[0])

    def is_restored(self):
        switches = [(b"?1049h", b"?1049l"), (b"?25l", b"?25h"), (b"?1000h", b"?1000l")]
        is_back = all(self.raw.rfind(on) <= self.raw.rfind(off) for on, off in switches)
        return is_back and termios.tcgetattr(self._theirs) == self._modes
