"""Computing BatchNorm's statistics anew."""

import functools

from fitkit.base.arguments import whole_number
from fitkit.base.scores import TRAIN, VALID
from fitkit.callbacks.base import Callback
from fitkit.records.events import Run
from fitkit.records.results import FitResult, Scores


class RecalibrateBatchNorm(Callback):
    """Before each validation and at the end, set the statistics to those of up to `batches` training batches.

    The pass has no augmentation and no `nnx.Dropout`, and leaves frozen layers alone. Training itself is unaffected.
    """

    _recalibrates = True

    def __init__(self, batches: int = 200) -> None:
        self.batches = whole_number("batches", batches)

    def on_fit_begin(self, run: Run) -> None:
        self._recalibrate = run._engine.after_restoring = functools.partial(run._engine.recalibrator(), self.batches)
        self._done_at: int | None = None

    def _refresh(self, run: Run) -> None:
        if self._done_at != run.step:
            self._recalibrate()
            self._done_at = run.step

    def on_split_begin(self, run: Run, split: str) -> None:
        if run.epochs and split == VALID:
            self._refresh(run)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if run.epochs and run.epoch == run.epochs and split == TRAIN:  # So that the last checkpoint has them.
            self._refresh(run)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        if result.error is None:
            self._refresh(run)
        del self._recalibrate
