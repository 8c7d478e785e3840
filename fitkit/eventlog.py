"""Reading a run's event log, which may still be growing, or have been cut off by a kill."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fitkit import jsontext

FILE_NAME = "events.jsonl"
VERSION = 1


def read_events(directory: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    path = Path(directory).expanduser() / FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no run: there is no {FILE_NAME}. Pass a Trainer's directory.")
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):
                return
            try:
                if number == 1:
                    jsontext.load("events", VERSION, line.decode())
                    continue
                event = json.loads(line)
            except ValueError as error:
                raise ValueError(f"Line {number} of {path} cannot be read: {error}") from error
            yield event
