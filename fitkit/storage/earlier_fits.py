"""What a checkpoint knows of the fits before its own: their records and their history.

A run keeps the last checkpoint of every fit. If each of those repeated all earlier fits, the disk would grow with the
square of their number. So a checkpoint's state holds its own fit alone, and the earlier ones are in a file beside it,
which only the newest checkpoints keep. Any later checkpoint's file serves an older one, and so do the states of the
checkpoints before it.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fitkit.history import joined_in_checkpoint
from fitkit.parallel.codec import pack, unpack


class Counts(NamedTuple):
    """A place in a run: how many records of fits, epochs and steps come before it. Checkpoints store this order."""

    fits: int = 0
    epochs: int = 0
    steps: int = 0


class RunPart(NamedTuple):
    """Consecutive fits of a run.

    Attributes:
        fits: The record of each.
        history: Their history, in the form that checkpoints hold.
        start: What comes before them.
    """

    fits: list[dict[str, Any]]
    history: Mapping[str, Any]
    start: Counts = Counts()

    @classmethod
    def in_state(cls, state: Mapping[str, Any]) -> "RunPart":
        """Return the part that a checkpoint's state holds. In version 1, that is the whole run."""
        return cls(state["fits"], state["history"], Counts(*state.get("start", ())))

    def reaches(self, place: Counts) -> bool:
        """Return whether this part ends at `place` or later."""
        held = (len(self.fits), len(self.history["epochs"]), len(self.history["steps"]["loss"]))
        return all(first + count >= end for first, count, end in zip(self.start, held, place, strict=True))

    def after(self, beginning: "RunPart") -> "RunPart":
        """Return the run up to this part's end, given a beginning of it that reaches this part's start."""
        history = joined_in_checkpoint(beginning.history, self.start.epochs, self.start.steps, self.history)
        return RunPart(beginning.fits[: self.start.fits] + self.fits, history)


@dataclass(frozen=True, eq=False)
class EarlierFits:
    """The beginning of a run, as the bytes of its file."""

    data: bytes

    @classmethod
    def of(cls, part: RunPart) -> "EarlierFits":
        """Return the file for a part that begins the run."""
        # The records are plain JSON, which `json` writes far faster than the codec. An epoch may be a NumPy integer.
        return cls(pack({"fits": json.dumps(part.fits, default=int), "history": part.history}))

    @functools.cached_property
    def part(self) -> RunPart:
        """What the file holds."""
        fields = unpack(self.data)
        return RunPart(json.loads(fields["fits"]), fields["history"])
