"""Reading a run's event log, which may still be growing, or have been cut off by a kill."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fitkit import jsontext
from fitkit.run_files import EVENTS

VERSION = 1


def log_in(directory: str | os.PathLike[str]) -> Path:
    path = Path(directory).expanduser() / EVENTS
    if not path.is_file():
        found = f"holds no run: there is no {EVENTS}" if path.parent.exists() else "does not exist"
        raise FileNotFoundError(f"{directory} {found}. Pass a Trainer's directory.")
    return path


def parse(lines: Iterable[tuple[int, bytes]], path: Path) -> Iterator[dict[str, Any]]:
    """The lines are numbered from 1."""
    for number, line in lines:
        if not line.endswith(b"\n"):
            return
        try:
            if number == 1:
                jsontext.load("events", VERSION, line.decode())
                continue
            event = json.loads(line)
        except ValueError as error:
            raise ValueError(f"Line {number} of {path} cannot be read as part of a fitkit run: {error}") from error
        yield event


def read_events(directory: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    with (path := log_in(directory)).open("rb") as lines:
        yield from parse(enumerate(lines, 1), path)
