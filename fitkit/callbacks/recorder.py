"""The callback that fills the history."""

import math

from fitkit.base.logged import add_values, forget_values_after
from fitkit.base.scores import TRAIN, by_history_key
from fitkit.callbacks.base import Callback
from fitkit.history import (
    History,
    add_epoch,
    add_steps,
    add_validation,
    begin_fit,
    epoch_rows,
    keep_first_steps,
    validation_rows,
)
from fitkit.records.events import Run, Steps, step_columns
from fitkit.records.logbook import Logged
from fitkit.records.results import FitResult, Scores, TrainerState


class ValueRecorder(Callback):
    """Adds the values of `run.log` to the trainer's history, in an evaluation too. The run's own has them already."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state

    def on_log(self, run: Run, logged: Logged) -> None:
        add_values(self._state.history.logged, logged.step, logged.values)


class Recorder(ValueRecorder):
    """Writes the fit's history and the trainer's. It runs first, so other callbacks find them current.

    Args:
        state: The trainer's counters and history, which span all of its fits.
    """

    def __init__(self, state: TrainerState) -> None:
        super().__init__(state)
        self._best_loss = math.inf  # This fit's lowest validation loss. The trainer's state has that of all fits.

    def on_fit_begin(self, run: Run) -> None:
        begin_fit(run.history, run.named_sets, run.counts_steps, run.first_step)
        begin_fit(self._state.history, run.named_sets)
        rows = validation_rows(run.history) if run.counts_steps else epoch_rows(run.history)
        losses_before_resume = [loss for loss in rows.columns.get("val_loss", ()) if loss < math.inf]
        self._best_loss = min(losses_before_resume, default=math.inf)

    def on_steps(self, run: Run, steps: Steps) -> None:
        if steps.split == TRAIN:
            for history in self._histories(run):
                add_steps(history, step_columns(steps))

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if run.is_mid_epoch and not (run.named_sets or run.counts_steps):  # This set is the whole validation.
            for history in self._histories(run):
                add_validation(history, run.step, by_history_key({split: scores}))

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.counts_steps:
            self._note_if_best(run, scores)
        if run.counts_steps or run.is_mid_epoch:
            for history in self._histories(run):
                add_validation(history, run.step, scores)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if not run.counts_steps:
            self._note_if_best(run, scores)
        for history in self._histories(run):
            add_epoch(history, run.epoch, scores)

    def _note_if_best(self, run: Run, scores: Scores) -> None:
        loss = scores.get("val_loss", math.nan)
        if loss < self._best_loss:
            self._best_loss = loss
            run.best_epoch = run.epoch
            run.best_step = run.step
        if loss < self._state.best_valid_loss:
            self._state.best_valid_loss = loss

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        # Steps that left the weights non-finite have been undone, so they leave the histories too.
        keep_first_steps(run.history, run.step + 1 - run.first_step)
        keep_first_steps(self._state.history, run.step)
        for history in self._histories(run):
            forget_values_after(history.logged, run.step)

    def _histories(self, run: Run) -> tuple[History, History]:
        return run.history, self._state.history
