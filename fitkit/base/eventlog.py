"""The lines of a run's event log, which may still be growing, have been cut off by a kill, or be damaged."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fitkit.base import jsontext
from fitkit.base.arguments import as_path
from fitkit.base.run_files import EVENTS
from fitkit.base.text import some

VERSION = 1
HEADER = jsontext.dump("events", VERSION, {}) + "\n"

# The checksum covers what stands before it. Only the time follows, so a resumed run repeats each checksum.
_CHECKSUM = re.compile(rb',"crc":"([0-9a-f]{8})"(,"time":[^,]*)?}\n')


def as_line(fields: str, time: float | None = None) -> str:
    """Finish a JSON object, given without its closing brace, with its checksum and any time."""
    end = "}\n" if time is None else f',"time":{time:.3f}}}\n'
    return f'{fields},"crc":"{zlib.crc32(fields.encode()):08x}"{end}'


def log_in(directory: str | os.PathLike[str]) -> Path:
    path = as_path("directory", directory) / EVENTS
    if not path.is_file():
        found = f"holds no run: there is no {EVENTS}" if path.parent.exists() else "does not exist"
        raise FileNotFoundError(f"{directory} {found}. Pass a Trainer's directory.")
    return path


def _event_in(line: bytes) -> dict[str, Any] | None:
    """Return None if the line is damaged. The first release wrote no checksums, so a line may lack one."""
    start = line.rfind(b',"crc":')
    checksum = _CHECKSUM.fullmatch(line, start) if start >= 0 else None
    if checksum and int(checksum[1], 16) != zlib.crc32(line[:start]):
        return None
    try:
        return json.loads(line.decode())
    except ValueError:
        return None


def parse(lines: Iterable[tuple[int, bytes]], path: Path, damaged_lines: list[int]) -> Iterator[dict[str, Any]]:
    """Yield the events of lines that are numbered from 1, and add the number of each damaged one to `damaged_lines`.

    A "history" event repeats all that the lines before it held, so it empties that list.
    """
    for number, line in lines:
        if not line.endswith(b"\n") and b"\0" not in line:  # It is still being written.
            return
        if number == 1:
            try:
                jsontext.load("events", VERSION, line.decode())
            except ValueError as error:
                raise ValueError(f"Line 1 of {path} cannot be read as part of a fitkit run: {error}") from error
        elif (event := _event_in(line)) is None:
            damaged_lines.append(number)
        else:
            if isinstance(event, dict) and event.get("event") == "history":
                damaged_lines.clear()
            yield event


def read_events(directory: str | os.PathLike[str], damaged_lines: list[int]) -> Iterator[dict[str, Any]]:
    with (path := log_in(directory)).open("rb") as lines:
        yield from parse(enumerate(lines, 1), path, damaged_lines)


def describe_damage(path: Path, damaged_lines: list[int]) -> str:
    return (
        f"{path} is damaged at line {some(damaged_lines)}, so what it held there is missing. Resuming the run "
        "restores the history from its checkpoint."
    )
