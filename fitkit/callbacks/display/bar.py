"""A progress bar on one line of a terminal, redrawn in place."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from tqdm import tqdm

_WIDTH_WITHOUT_A_TERMINAL = 160
_LAYOUT = "{desc} {percentage:3.0f}%|{bar:8}|{unit}"
_GAUGE_WIDTH = len(" 100%|12345678| ")


def terminal_width() -> int:
    """Return the number of columns of standard output, or a generous default if it is not a terminal."""
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or _WIDTH_WITHOUT_A_TERMINAL
    except (AttributeError, OSError, ValueError):
        return _WIDTH_WITHOUT_A_TERMINAL


class _UnmonitoredTqdm(tqdm):
    monitor_interval = 0  # No helper thread: the line is redrawn only on request.


class Bar:
    """A progress bar that stands in for `sys.stdout` until it is closed, so that what is printed goes above it.

    Attributes:
        is_live: False if it is not wanted, if the output is a file or a pipe, or if another bar has the line. The bar
            then does nothing.
    """

    def __init__(self, *, is_wanted: bool = True) -> None:
        self._stream = sys.stdout
        self.is_live = is_wanted and _can_redraw(self._stream) and not isinstance(self._stream, Bar)
        self._is_drawn = False
        self._is_mid_line = False  # The program has printed part of a line, which the bar must not overwrite.
        if self.is_live:
            self._tqdm = _UnmonitoredTqdm(
                total=1, file=self._stream, leave=False, ncols=1000, nrows=100, bar_format=_LAYOUT, delay=1
            )
            sys.stdout = self

    def draw(self, heading: str, share: float, fields: Sequence[str]) -> None:
        """Show the heading, a gauge filled to `share`, and as many of `fields` as the line has room for."""
        if not self.is_live or self._is_mid_line:
            return
        room = terminal_width() - _GAUGE_WIDTH - 1  # Writing in the last column would wrap the line.
        heading = heading[: max(1, room)]
        self._tqdm.n = min(share, 1)
        self._tqdm.desc = heading
        self._tqdm.unit = f" {_join_within(fields, room - len(heading))}"
        self._tqdm.refresh()
        self._is_drawn = True

    def close(self) -> None:
        """Erase the bar, and put the real `sys.stdout` back."""
        if self.is_live:
            self._erase()
            self._tqdm.close()
            if sys.stdout is self:
                sys.stdout = self._stream

    def write(self, text: str) -> int:
        """Erase the bar, and write to the real `sys.stdout`."""
        if text:
            self._erase()
            self._is_mid_line = not text.endswith("\n")
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._tqdm.clear()


def _can_redraw(stream: TextIO) -> bool:
    if type(stream).__module__.startswith("ipykernel"):
        return True
    return hasattr(stream, "isatty") and stream.isatty()


def _join_within(fields: Sequence[str], width: int) -> str:
    """Join as many whole fields as fit into `width`, because half a number would mislead."""
    while fields and len(" ".join(fields)) > width:
        fields = fields[:-1]
    spacious = "  ".join(fields)
    return spacious if len(spacious) <= width else " ".join(fields)
