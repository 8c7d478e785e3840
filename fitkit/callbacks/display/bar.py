"""One line of a terminal that is redrawn in place."""

import os
import sys
from typing import Any

from tqdm import tqdm

_COLUMNS_WITHOUT_A_TERMINAL = 160


class _Line(tqdm):
    monitor_interval = 0  # No helper thread: the line is redrawn only on request.


def columns() -> int:
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or _COLUMNS_WITHOUT_A_TERMINAL
    except (AttributeError, OSError, ValueError):
        return _COLUMNS_WITHOUT_A_TERMINAL


class Bar:
    """Stands in for standard output while it is live, so that what the program prints goes above it.

    It does nothing if the output is a file or a pipe, or if another bar has the line.
    """

    def __init__(self) -> None:
        self._stream = stream = sys.stdout
        can_redraw = type(stream).__module__.startswith("ipykernel") or getattr(stream, "isatty", bool)()
        self.is_live = can_redraw and not isinstance(stream, Bar)
        self._is_drawn = self._in_mid_line = False
        if self.is_live:
            layout = "{desc} {percentage:3.0f}%|{bar:8}|{unit}"
            self._line = _Line(total=1, file=stream, leave=False, ncols=1000, nrows=100, bar_format=layout, delay=1)
            sys.stdout = self

    def draw(self, heading: str, share: float, fields: list[str]) -> None:
        if not self.is_live or self._in_mid_line:
            return
        heading = heading[: max(1, columns() - 17)]
        room = columns() - len(f"{heading} 100%|12345678| ") - 1
        while fields and len(" ".join(fields)) > room:  # Half a number would mislead.
            fields = fields[:-1]
        details = ("  " if len("  ".join(fields)) <= room else " ").join(fields)
        self._line.n, self._line.desc, self._line.unit = min(share, 1), heading, f" {details}"
        self._line.refresh()
        self._is_drawn = True

    def close(self) -> None:
        if self.is_live:
            self._clear()
            self._line.close()
            if sys.stdout is self:
                sys.stdout = self._stream

    def write(self, text: str) -> int:
        if text:
            self._clear()
            self._in_mid_line = not text.endswith("\n")
        return self._stream.write(text)

    def _clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._line.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
