"""Keeping a view up to date with a run's directory, which is only read."""

import os
import time
from pathlib import Path

from fitkit.base import eventlog
from fitkit.base.run_files import LOCK
from fitkit.dashboard.view import RunView
from fitkit.records.eta import Pace

_BYTES_PER_POLL = 1 << 22
_QUIET_SECONDS = 1.5


class Follower:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._path = eventlog.log_in(directory)
        self.view = RunView(self._path.parent)
        self._offset, self._lines, self._last_read = 0, 0, b""
        self._looked_at = -_QUIET_SECONDS
        self.is_behind = True
        self._damaged_lines: list[int] = []

    @property
    def damage(self) -> str | None:
        """What is wrong with the part of the log that has been read, in words."""
        return eventlog.describe_damage(self._path, self._damaged_lines) if self._damaged_lines else None

    def poll(self) -> bool:
        """Take in some of what is new, and return whether there was any."""
        was_behind, was_dead = self.is_behind, self.view.outcome == "died"
        lines = self._new_lines()
        numbered, self._lines = enumerate(lines, self._lines + 1), self._lines + len(lines)
        try:
            self.view.feed(eventlog.parse(numbered, self._path, self._damaged_lines))
        except (KeyError, TypeError) as error:
            foreign = f"{self._path} has an event that fitkit did not write ({error!r})."
            raise ValueError(self.damage or foreign) from error
        if was_behind or was_dead:  # The times of earlier events may lie before a break.
            self.view.pace = Pace()
        if self.is_behind or time.monotonic() - self._looked_at < _QUIET_SECONDS:
            return bool(lines)
        self._looked_at = time.monotonic()
        return self.view.look_for_checkpoints() | bool(lines or self._has_died())

    def catch_up(self) -> None:
        self.poll()
        while self.is_behind:
            self.poll()
        self._has_died()

    def _new_lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_read))
                if file.read(len(self._last_read)) != self._last_read:  # A resume or a new run has cut it back.
                    self.view.reset()
                    self._damaged_lines.clear()
                    self._offset, self._lines, self._last_read, self.is_behind = 0, 0, b"", True
                    return []
                lines = file.readlines(_BYTES_PER_POLL)
        except FileNotFoundError:
            lines = []
        lines = [line for line in lines if line.endswith(b"\n")]
        size = sum(map(len, lines))
        self._offset, self.is_behind = self._offset + size, size >= _BYTES_PER_POLL
        # Enough to reach back to an event with a time, since a resumed run repeats its steps to the byte.
        self._last_read = (self._last_read + b"".join(lines[-1100:]))[-80_000:]
        return lines

    def _has_died(self) -> bool:
        """The run has not ended, yet no process holds the directory."""
        if self.view.outcome != "running" or _is_locked(self._path.with_name(LOCK)):
            return False
        if self._path.exists() and b"\n" in _after(self._path, self._offset):
            return False
        self.view.outcome, self.view.reason = "died", 'its process is gone; if_exists="resume" goes on with it'
        return True


def _after(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.readline()


def _is_locked(path: Path) -> bool:
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False
