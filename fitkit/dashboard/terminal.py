"""Lending the program's terminal to the dashboard's process, and getting it back whatever happens."""

import contextlib
import os
import sys
import tempfile

# Mouse, focus, paste and keyboard reports off; wrapping and the cursor on; back from the alternate screen.
_BACK_TO_NORMAL = (
    b"\x1b[?1000l\x1b[?1003l\x1b[?1015l\x1b[?1006l\x1b[?1004l\x1b[?2004l\x1b[?2048l\x1b[?2026l\x1b[<u"
    b"\x1b[?7h\x1b[0m\x1b[?1049l\x1b[?25h"
)


def has_a_terminal() -> bool:
    """Whether the program may take over the screen: it has one, and is not a background job."""
    if os.name != "posix" or os.environ.get("TERM") == "dumb" or not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


def replay(file: int, onto: int) -> None:
    offset = 0
    with contextlib.suppress(OSError):
        while chunk := os.pread(file, 1 << 16, offset):
            offset += os.write(onto, chunk)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


class Loan:
    """Meanwhile, what the program writes to the terminal goes to `output`: a file, so that it never has to wait."""

    def __init__(self) -> None:
        import termios

        _flush()
        self._modes = termios.tcgetattr(0)
        self._originals = {number: os.dup(number) for number in (1, 2) if os.isatty(number)}
        self.screen = self._originals[1]
        self.output, name = tempfile.mkstemp()
        os.unlink(name)
        for number in self._originals:
            os.dup2(self.output, number)

    def end(self, *, is_tidy: bool) -> None:
        import termios

        with contextlib.suppress(OSError, termios.error):
            if not is_tidy:
                os.write(self.screen, _BACK_TO_NORMAL)
            termios.tcsetattr(0, termios.TCSANOW, self._modes)
        _flush()
        for number, original in self._originals.items():
            os.dup2(original, number)
        replay(self.output, 1)
        for descriptor in (self.output, *self._originals.values()):
            os.close(descriptor)
