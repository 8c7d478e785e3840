"""What callbacks are told: the run, and blocks of steps. Plain Python and NumPy values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fitkit.history import History
from fitkit.interrupt import Interrupter
from fitkit.results import Scores

TRAIN, VALID = "train", "valid"
VALID_PREFIX = "val_"


@dataclass(frozen=True)
class ScoreInfo:
    """How to read a score. `higher_is_better` is None when the direction is unknown."""

    name: str
    higher_is_better: bool | None = None
    format: str = ".4f"

    def show(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        fixed_point_misleads = self.format.endswith("f") and value != 0 and not 1e-3 <= abs(value) < 1e6
        return format(value, ".3e" if fixed_point_misleads else self.format)


@dataclass(frozen=True)
class SplitInfo:
    """The size of one pass over a split, and the scores that it gives."""

    rows: int
    steps: int
    scores: Mapping[str, ScoreInfo]


@dataclass(frozen=True, eq=False)
class Steps:
    """A block of consecutive steps of one split.

    `first` counts from 1: over the trainer's life in training, within the pass otherwise. `loss[i]` and
    `lr[i]` belong to step `first + i`; the rate is NaN where fitkit sets none. `rows` is the number of rows
    in this block, and `done` the number of steps of this pass that have now run.
    """

    split: str
    first: int
    loss: np.ndarray
    lr: np.ndarray
    rows: int
    done: int
    _compute_scores: Callable[[], Scores] = field(repr=False)

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def scores(self) -> Scores:
        """The running scores of this pass, up to the end of this block. Computed when first read."""
        return self._compute_scores()


@dataclass(eq=False)
class Run:
    """A fit in progress.

    The fit covers epochs `first_epoch` to `epochs`, numbered over the trainer's life; `epoch` is the current
    one and `step` the number of steps done. `history` is this fit's. A callback may set `best_epoch`.
    """

    module: Any = field(repr=False)
    splits: Mapping[str, SplitInfo]
    first_epoch: int = 0
    epochs: int = 0
    epoch: int = 0
    step: int = 0
    best_epoch: int | None = None
    history: History = field(default_factory=History)
    _control: Interrupter = field(default_factory=Interrupter, repr=False)

    @property
    def scores(self) -> dict[str, ScoreInfo]:
        """The definitions of the scores that an epoch gives, keyed as in the history."""
        return by_history_key({name: split.scores for name, split in self.splits.items()})

    def stop(self, reason: str = "stop requested") -> None:
        """End the fit gracefully; it returns with this reason."""
        self._control.stop(reason)


def by_history_key(by_split: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    valid = {VALID_PREFIX + name: value for name, value in by_split.get(VALID, {}).items()}
    return {**by_split.get(TRAIN, {}), **valid}
