"""Computing BatchNorm's statistics anew."""

from collections.abc import Callable

from fitkit.base.arguments import whole_number
from fitkit.base.scores import TRAIN
from fitkit.callbacks.base import Callback
from fitkit.records.events import Run
from fitkit.records.results import FitResult, Scores


class RecalibrateBatchNorm(Callback):
    """Sets BatchNorm's statistics to those of the training data, before each validation and at the end of a fit.

    It is for short fits, after which running statistics still hold much of their initial values. The pass has no
    augmentation and no `nnx.Dropout`, and leaves frozen layers alone. Training itself is unaffected.

    Args:
        batches: The most training batches that one pass reads.
    """

    recalibrates_batch_norm = True

    def __init__(self, batches: int = 200) -> None:
        self.batches = whole_number("batches", batches)

    def on_fit_begin(self, run: Run) -> None:
        self._recalibrate: Callable[[int], None] | None = run.batch_norm_recalibrator()
        self._current_at_step: int | None = None

    def on_split_begin(self, run: Run, split: str) -> None:
        if split in run.validation_sets:
            self._refresh(run)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        is_last_epoch = run.kind == "fit" and not run.counts_steps and run.epoch == run.epochs
        if is_last_epoch and split == TRAIN:  # So that the last checkpoint has them.
            self._refresh(run)

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.step == run.last_step:  # Likewise, for a fit in steps that has no validation set.
            self._refresh(run)

    def on_restore(self, run: Run) -> None:
        self._current_at_step = None
        if self._recalibrate is None:  # This callback has ended, and a later one has put the best weights back.
            run.batch_norm_recalibrator()(self.batches)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        if result.error is None:
            self._refresh(run)
        self._recalibrate = None  # It holds on to the training data.

    def _refresh(self, run: Run) -> None:
        if self._recalibrate and self._current_at_step != run.step:
            self._recalibrate(self.batches)
            self._current_at_step = run.step
