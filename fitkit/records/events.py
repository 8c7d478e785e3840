"""What callbacks are told: the run, and blocks of steps. Plain Python and NumPy values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fitkit.base.arguments import number_within, positive_number
from fitkit.base.interrupt import Interrupter
from fitkit.base.scores import ScoreInfo, by_history_key
from fitkit.history import History
from fitkit.records.results import Scores
from fitkit.records.usage import Usage


@dataclass(frozen=True)
class SplitInfo:
    """The size of one pass over a split, and the scores that it gives. A stream may not tell its size."""

    rows: int | None
    steps: int | None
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
    _read_usage: Callable[[], Usage] = field(repr=False)
    grad_norm: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def scores(self) -> Scores:
        """The running scores of this pass, up to the end of this block. Computed when first read."""
        return self._compute_scores()

    @cached_property
    def usage(self) -> Usage:
        return self._read_usage()


@dataclass(eq=False)
class Run:
    """A fit or an evaluation in progress.

    A fit covers epochs `first_epoch` to `epochs`, numbered over the trainer's life, and begins with step
    `first_step`; an evaluation has `epochs` 0. `epoch` is the current one and `step` the number of steps done.
    `history` is this fit's. `resumed` says that the fit goes on from a checkpoint. A callback may set `best_epoch`.
    `settings` has those of the compiled model, the trainer and the fit, as plain values.
    """

    module: Any = field(repr=False)
    model: str = ""
    label: str | None = None
    directory: Path | None = None
    epoch: int = 0
    step: int = 0
    splits: Mapping[str, SplitInfo] = field(default_factory=dict)
    first_epoch: int = 0
    epochs: int = 0
    first_step: int = 0
    best_epoch: int | None = None
    resumed: bool = False
    history: History = field(default_factory=History)
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _control: Interrupter = field(default_factory=Interrupter, repr=False)
    _shared: Interrupter | None = field(default=None, repr=False)
    _final_reason: str | None = field(default=None, repr=False)
    _engine: Any = field(default=None, repr=False)
    _rate_scale: tuple[float, float] = field(default=(1, 0), repr=False)
    _continues: bool = field(default=False, repr=False)  # The second fit of one call, as in fine_tune.
    is_mid_epoch: bool = field(default=False, repr=False)  # A validation is under way within an epoch.

    @property
    def kind(self) -> Literal["fit", "evaluation"]:
        return "fit" if self.epochs else "evaluation"

    @property
    def definitions(self) -> dict[str, ScoreInfo]:
        """The definitions of the scores of every split, by their plain names, such as "loss"."""
        return {name: info for split in self.splits.values() for name, info in split.scores.items()}

    def fail(self, error: BaseException) -> None:
        """End this run by raising `error` from it. Thread-safe."""
        self._control.fail(error)

    @property
    def scores(self) -> dict[str, ScoreInfo]:
        """The definitions of the scores that an epoch gives, keyed as in the history."""
        return by_history_key({name: split.scores for name, split in self.splits.items()})

    @property
    def _about(self) -> tuple[str, dict[str, ScoreInfo]]:
        return self.model, {name: info for split in self.splits.values() for name, info in split.scores.items()}

    def scale_lr(self, factor: float, *, floor: float = 0.0) -> None:
        """Multiply the rate for the rest of this fit, on top of any schedule, but not to below `floor`."""
        if self._engine is None:
            raise ValueError("Only a fit that is under way has a rate to scale.")
        self._engine.require_rate("Scaling the rate")
        scale, lowest = self._rate_scale
        factor = positive_number("factor", factor)
        self._rate_scale = scale * factor, max(lowest * factor, number_within("floor", floor, 0))

    def stop(self, reason: str = "stop requested", *, final: bool = False) -> None:
        """End gracefully, with this reason, together with any run that shares the interrupter.

        `final=True` says that this fit has nothing more to gain: it alone ends, and a resume leaves it ended.
        """
        if final:
            self._final_reason = self._final_reason or str(reason)
        (self._control if final else self._shared or self._control).stop(reason)
