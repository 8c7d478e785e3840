"""The names in a run's directory, for its writer and its readers."""

import re
from pathlib import Path
from typing import NamedTuple

SETTINGS, EVENTS, EPOCHS, APPLICATION_LOG = "run.json", "events.jsonl", "epochs.csv", "fitkit.log"
CHECKPOINTS, LOCK = "checkpoints", ".fitkit.lock"
DAMAGED = ".damaged"
_CHECKPOINT = re.compile(rf"(\d{{6,}})-step-(\d+)({re.escape(DAMAGED)})?")


class Entry(NamedTuple):
    number: int
    step: int
    path: Path
    is_set_aside: bool


def checkpoint_name(number: int, step: int) -> str:
    return f"{number:06d}-step-{step}"


def checkpoints_in(folder: Path) -> list[Entry]:
    """Oldest first."""
    try:
        matches = [(_CHECKPOINT.fullmatch(path.name), path) for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(Entry(int(match[1]), int(match[2]), path, bool(match[3])) for match, path in matches if match)
