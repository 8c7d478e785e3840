"""The line format of a run's event log, `events.jsonl`.

The first line is a header with the format's version. Each later line is one event, as a JSON object with a checksum.
A reader must expect a log that is still growing, was cut off by a kill, or is damaged.
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fitkit.base import jsontext
from fitkit.base.arguments import as_path
from fitkit.base.run_files import EVENTS
from fitkit.base.text import short_list

# A decoded line. Its key "event" names the kind, such as "step", which decides the other keys.
Event: TypeAlias = dict[str, Any]

VERSION = 1
HEADER = jsontext.dump("events", VERSION, {}) + "\n"

# The checksum covers what stands before it. Only the time follows, so a resumed run repeats each checksum.
_CHECKSUM = re.compile(rb',"crc":"([0-9a-f]{8})"(,"time":[^,]*)?}\n')


def as_line(fields: str, time: float | None = None) -> str:
    """Return a line of the log: the JSON object `fields`, which lacks its closing brace, then its checksum and time."""
    checksum = zlib.crc32(fields.encode())
    end = "}\n" if time is None else f',"time":{time:.3f}}}\n'
    return f'{fields},"crc":"{checksum:08x}"{end}'


def log_in(directory: str | os.PathLike[str]) -> Path:
    """Return the path of the event log in a run's directory, or raise `FileNotFoundError`."""
    path = as_path("directory", directory) / EVENTS
    if not path.is_file():
        found = f"holds no run: there is no {EVENTS}" if path.parent.exists() else "does not exist"
        raise FileNotFoundError(f"{directory} {found}. Pass a Trainer's directory.")
    return path


def read_events(directory: str | os.PathLike[str], damaged_lines: list[int]) -> Iterator[Event]:
    """Yield the events of the run in `directory`, and keep `damaged_lines` up to date as `parse` does."""
    path = log_in(directory)
    with path.open("rb") as lines:
        yield from parse(enumerate(lines, start=1), path, damaged_lines)


def parse(lines: Iterable[tuple[int, bytes]], path: Path, damaged_lines: list[int]) -> Iterator[Event]:
    """Yield the event of each sound line, up to a line that is still being written.

    Args:
        lines: Each line with its number in the file, counted from 1.
        path: The log's path, for error messages.
        damaged_lines: A list that gets the number of each damaged line. A "history" event repeats all that the lines
            before it held, so it empties the list.
    """
    for number, line in lines:
        # Zero bytes are what a power cut leaves, so a line with them is damaged and will never be finished.
        is_unfinished = not line.endswith(b"\n") and b"\0" not in line
        if is_unfinished:
            return
        if number == 1:
            _check_header(line, path)
            continue
        event = _decode_event(line)
        if event is None:
            damaged_lines.append(number)
            continue
        if isinstance(event, dict) and event.get("event") == "history":
            damaged_lines.clear()
        yield event


def _check_header(line: bytes, path: Path) -> None:
    try:
        jsontext.load("events", VERSION, line.decode())
    except ValueError as error:
        raise ValueError(f"Line 1 of {path} cannot be read as part of a fitkit run: {error}") from error


def _decode_event(line: bytes) -> Event | None:
    """Return the line's event, or None if it is damaged. The first release wrote no checksums, so it may lack one."""
    start = line.rfind(b',"crc":')
    checksum = _CHECKSUM.fullmatch(line, start) if start >= 0 else None
    if checksum and int(checksum[1], 16) != zlib.crc32(line[:start]):
        return None
    try:
        return json.loads(line.decode())
    except ValueError:
        return None


def values_of_step(event: Event) -> dict[str, float | str]:
    """Return the values of a "step" event by their keys in `history.steps`. Those that are not finite are strings."""
    values = {name: event[name] for name in ("loss", "lr", "grad_norm") if name in event}
    return values | event.get("terms", {})


def describe_damage(path: Path, damaged_lines: list[int]) -> str:
    """Return the text of the warning about a log's damaged lines."""
    return (
        f"{path} is damaged at line {short_list(damaged_lines)}, so what it held there is missing. Resuming the run "
        "restores the history from its checkpoint."
    )
