"""What fits and evaluations return, and a trainer's counters."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fitkit import jsontext
from fitkit.arguments import nearest_first
from fitkit.history import History


class Scores(Mapping[str, Any]):
    """A read-only mapping from `"loss"` and the metrics' names to their values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(f"There is no score {name!r}. There are {nearest_first(name, self)}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        shown = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in self.items())
        return f"Scores({', '.join(shown)})"


@dataclass(frozen=True)
class FitResult:
    """The outcome of one fit.

    `stop_reason` is None when the fit ran to its end. `best_epoch` is that of the lowest validation loss,
    or of early stopping's monitor; it is None when there is nothing to judge by. `error` is set only in
    the result that `on_fit_end` gets from a fit that is about to raise.
    """

    history: History
    stop_reason: str | None = None
    best_epoch: int | None = None
    error: BaseException | None = None


@dataclass
class TrainerState:
    """Finished epochs and steps, the lowest validation loss and the history, over all of a trainer's fits."""

    epoch: int = 0
    step: int = 0
    best_valid_loss: float = math.inf
    history: History = field(default_factory=History)

    def to_json(self) -> str:
        return jsontext.dump("state", 1, {**vars(self), "history": self.history._to_fields()})

    @classmethod
    def from_json(cls, text: str) -> "TrainerState":
        fields = jsontext.load("state", 1, text)
        history = History._from_fields(fields["history"])
        return cls(fields["epoch"], fields["step"], float(fields["best_valid_loss"]), history)
