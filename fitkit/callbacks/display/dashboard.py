"""The full-screen dashboard, as a callback."""

import atexit
import base64
import logging
import signal
import sys
import threading
import time
from typing import Any, Self

import numpy as np

from fitkit.base.arguments import flag
from fitkit.base.extras import require
from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX
from fitkit.base.text import printable
from fitkit.callbacks.base import Callback
from fitkit.callbacks.display.notebook import in_notebook
from fitkit.callbacks.display.terminal import plain_display
from fitkit.callbacks.logs.event_source import EventSource, tagged
from fitkit.dashboard.process import DashboardProcess
from fitkit.dashboard.terminal import has_a_terminal
from fitkit.errors import warn
from fitkit.records.events import Run, Steps
from fitkit.records.results import Evaluation, FitResult, Scores
from fitkit.records.summary import Summary

_SECONDS_BETWEEN_PROGRESS_EVENTS = 0.05
_STEPS_PER_EVENT = 1 << 16


class _Feed(EventSource):
    def __init__(self, process: DashboardProcess) -> None:
        self._process, self._progress_at = process, 0.0

    def _append(self, lines: str) -> None:
        self._process.send(lines, may_drop=not lines.startswith(('{"event":"begin"', '{"event":"end"')))

    def on_fit_begin(self, run: Run) -> None:
        self._write_begin(run, directory=run.directory and str(run.directory))
        if run.resumed:
            self._write_steps(run.first_step, run.history.steps["loss"], run.history.steps["lr"])
            columns = dict(run.history)
            steps = run.splits[TRAIN].steps or (run.step + 1 - run.first_step) // max(1, len(run.history.epochs))
            for place, epoch in enumerate(run.history.epochs):
                scores = tagged({key: column[place] for key, column in columns.items()})
                step = run.first_step - 1 + (place + 1) * steps
                for split, info in run.splits.items():
                    own = {name: scores.get(VALID_PREFIX * (split == VALID) + name, "nan") for name in info.scores}
                    self._write("split_end", split=split, step=step, scores=own)
                self._write("epoch_end", epoch=epoch, scores=scores)

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.epochs and steps.split == TRAIN:
            self._write_steps(steps.first, steps.loss, steps.lr)
        if (now := time.monotonic()) - self._progress_at >= _SECONDS_BETWEEN_PROGRESS_EVENTS:
            self._progress_at = now
            self._write_progress(run, steps)

    def _write_steps(self, first: int, *lines: np.ndarray) -> None:
        for start in range(0, len(lines[0]), _STEPS_PER_EVENT):
            parts = (line[start : start + _STEPS_PER_EVENT].astype("<f4").tobytes() for line in lines)
            loss, lr = (base64.b64encode(part).decode() for part in parts)
            self._write("steps", first=first + start, loss=loss, lr=lr)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._write_end(run, result)


class Dashboard(Callback):
    """A full-screen view of training and evaluation, for `progress=`. Needs the `dashboard` extra.

    It opens with the first run, and spans all that follow until `close()`, the end of its `with` block or the end
    of the program; an error closes it at once. With `persistent=True`, closing waits for the user to leave.
    Without a terminal it gives the plain display.
    """

    is_observer = True

    def __init__(self, *, persistent: bool = False) -> None:
        for module in ("textual", "textual_plot"):
            require(module, "dashboard")
        self.persistent = flag("persistent", persistent)
        self._spans_runs, self._was_dismissed = True, False
        self._process: DashboardProcess | None = None
        self._run: Run | None = None
        self._summaries: list[tuple[str | None, Summary]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._close(lingers=kind is None)

    def close(self) -> None:
        """Give the terminal back, and print what the program wrote meanwhile and the summary."""
        self._close(lingers=True)

    def _close_at_exit(self) -> None:
        self._close(lingers=not hasattr(sys, "last_value"))

    def _close(self, *, lingers: bool) -> None:
        process, self._process, self._was_dismissed = self._process, None, False
        atexit.unregister(self._close_at_exit)
        try:
            if process and lingers and self.persistent:
                process.send('{"event":"linger"}\n')
                process.has_ended.wait()
        finally:
            if process:
                process.close()
            summaries, self._summaries = self._summaries, []
            for reason, summary in summaries:
                print(summary if reason is None else f"stopped: {printable(reason)}\n{summary}", flush=True)
                logging.getLogger("fitkit").info("summary\n%s", summary)

    def _obey(self, command: str) -> None:
        if (run := self._run) is None:
            return
        if command == "stop":
            run.stop("stopped from the dashboard")
            return
        run.fail(KeyboardInterrupt())
        for _ in range(2):  # If it is held up, in a callback say, it takes Ctrl-C twice.
            time.sleep(0.3)
            if self._run is run and self._thread is threading.main_thread():
                signal.pthread_kill(self._thread.ident or 0, signal.SIGINT)

    def on_fit_begin(self, run: Run) -> None:
        self._notice_an_end()
        if self._process is None and not self._was_dismissed and has_a_terminal() and not in_notebook():
            try:
                self._process = DashboardProcess.start(self._obey)
            except OSError as error:
                warn(f"The dashboard could not start ({error}). Training goes on with the plain display.")
            atexit.register(self._close_at_exit)
        self._run, self._thread = run, threading.current_thread()
        self._display = _Feed(self._process) if self._process else plain_display()
        self._display.on_fit_begin(run)

    def _notice_an_end(self) -> None:
        if (process := self._process) and process.has_ended.is_set():
            self._close(lingers=False)
            self._was_dismissed = True
            if self._run:
                self._display = plain_display()
                self._display.on_fit_begin(self._run)
            if not process.was_left:
                warn("The dashboard's process has ended unexpectedly. Training goes on with the plain display.")

    def on_epoch_begin(self, run: Run) -> None:
        self._display.on_epoch_begin(run)

    def on_split_begin(self, run: Run, split: str) -> None:
        self._display.on_split_begin(run, split)

    def on_steps(self, run: Run, steps: Steps) -> None:
        self._notice_an_end()
        self._display.on_steps(run, steps)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        self._display.on_split_end(run, split, scores)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        self._display.on_epoch_end(run, scores)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._run = None
        self._display.on_fit_end(run, result)
        self._ended(result)

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self._run = None
        self._display.on_evaluate_end(run, result)
        self._ended(result)

    def _ended(self, result: FitResult | Evaluation) -> None:
        if self._process and result.error is None:
            reason, summary = result.stop_reason, result.summary()
            if isinstance(result, Evaluation) and self._summaries and _includes(summary, self._summaries[-1][1]):
                reason = self._summaries.pop()[0] or reason
            self._summaries.append((reason, summary))
        if result.error is not None or not self._spans_runs:
            self._close(lingers=result.error is None)


def _includes(later: Summary, earlier: Summary) -> bool:
    return {repr(row) for row in earlier.rows} <= {repr(row) for row in later.rows}
