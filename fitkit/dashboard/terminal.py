"""Handing the program's terminal to the dashboard's process, and getting it back whatever happens."""

import contextlib
import os
import sys
import tempfile

_STDIN = 0
_STDOUT = 1
_STDERR = 2

_RESET_SCREEN = (
    b"\x1b[?1000l\x1b[?1003l\x1b[?1015l\x1b[?1006l"  # No mouse reports.
    b"\x1b[?1004l\x1b[?2004l\x1b[?2048l"  # No reports of focus, pasting or resizing.
    b"\x1b[?2026l\x1b[<u"  # No synchronized output, and the plain keyboard protocol.
    b"\x1b[?7h\x1b[0m"  # Lines wrap, and text has no style.
    b"\x1b[?1049l\x1b[?25h"  # Leave the alternate screen, and show the cursor.
)


def has_a_terminal() -> bool:
    """Return whether the program may take over the screen: it has a terminal, and is not a background job."""
    if os.name != "posix" or os.environ.get("TERM") == "dumb":
        return False
    if not (os.isatty(_STDIN) and os.isatty(_STDOUT)):
        return False
    try:
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:
        return True


def replay_output(source: int, destination: int) -> None:
    """Copy the file behind the descriptor `source`, from its start, to the descriptor `destination`."""
    offset = 0
    with contextlib.suppress(OSError):
        while chunk := os.pread(source, 1 << 16, offset):
            offset += os.write(destination, chunk)


class TerminalRedirect:
    """Sends what the program writes to its terminal into a temporary file, until `restore` is called.

    The redirect is of the file descriptors, so it also catches C libraries. It goes to a file and not a pipe, so that
    the program never has to wait for a reader.

    Attributes:
        screen_descriptor: The real terminal.
        output_descriptor: The temporary file.
    """

    def __init__(self) -> None:
        import termios  # Windows does not have it.

        _flush_standard_streams()
        self._terminal_modes = termios.tcgetattr(_STDIN)
        self._originals = {stream: os.dup(stream) for stream in (_STDOUT, _STDERR) if os.isatty(stream)}
        self.screen_descriptor = self._originals[_STDOUT]
        self.output_descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        for stream in self._originals:
            os.dup2(self.output_descriptor, stream)

    def restore(self, *, reset_screen: bool) -> None:
        """End the redirect, and print what the program wrote meanwhile.

        Args:
            reset_screen: Whether to leave full-screen mode on behalf of a dashboard that was killed.
        """
        import termios

        with contextlib.suppress(OSError, termios.error):
            if reset_screen:
                os.write(self.screen_descriptor, _RESET_SCREEN)
            termios.tcsetattr(_STDIN, termios.TCSANOW, self._terminal_modes)
        _flush_standard_streams()
        for stream, original in self._originals.items():
            os.dup2(original, stream)
        replay_output(self.output_descriptor, _STDOUT)
        for descriptor in (self.output_descriptor, *self._originals.values()):
            os.close(descriptor)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
