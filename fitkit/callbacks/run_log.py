"""Writing a run's event log, its table of epochs and its application log."""

import contextlib
import csv
import io
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fitkit import eventlog, jsontext
from fitkit.callbacks.application_log import ApplicationLog
from fitkit.callbacks.event_source import EventSource, failure_of
from fitkit.errors import warn
from fitkit.events import Run, Steps
from fitkit.history import History
from fitkit.results import Evaluation, FitResult, Scores
from fitkit.run_files import APPLICATION_LOG, EPOCHS, EVENTS
from fitkit.scoring import TRAIN, shown
from fitkit.storage.files import replacing
from fitkit.text import printable

_SECONDS_BETWEEN_PROGRESS_EVENTS = 1.0


def _numbers(values: np.ndarray) -> list[str]:
    """Nine digits give a float32 back exactly."""
    return [f"{value:.9g}" if math.isfinite(value) else f'"{value}"' for value in values.tolist()]


def _csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    def cell(value: Any) -> Any:  # A spreadsheet would run text that begins like a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@") else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


class RunLog(EventSource):
    """Each step has its own line, so the log does not depend on how the clock grouped steps into calls."""

    def __init__(self, directory: Path, history: History) -> None:
        self._directory, self._history = directory, history

    def on_fit_begin(self, run: Run) -> None:
        self._files = contextlib.ExitStack()
        self._progress_at = time.monotonic()
        self._columns: list[str] | None = None
        self._resumed_at = run.step
        with self._files:
            self._events = self._files.enter_context((self._directory / EVENTS).open("ab"))
            self._log = self._files.enter_context(ApplicationLog(self._directory / APPLICATION_LOG))
            if not run.resumed:
                self._begin(run)
            self._files = self._files.pop_all()

    def _begin(self, run: Run) -> None:
        if self._events.tell() == 0:
            self._append(jsontext.dump("events", eventlog.VERSION, {}) + "\n")
        self._write_begin(run)
        kind = "fit" if run.epochs else "evaluation"
        self._log.info(printable(f"{kind} of {run.model} begins" + (f": {run.label}" if run.label else "")))

    def get_state(self) -> dict[str, int]:
        return {"events": self._events.tell(), "log": self._log.size}

    def set_state(self, state: dict[str, int]) -> None:
        """Drop what came after the checkpoint."""
        for name, size in ((EVENTS, state["events"]), (APPLICATION_LOG, state["log"])):
            path = self._directory / name
            if path.stat().st_size < size:
                warn(f"{path} is shorter than it was at the checkpoint, so it will have a gap. Training is unaffected.")
                size = path.read_bytes().rfind(b"\n") + 1
            os.truncate(path, size)
        if self._events.seek(0, os.SEEK_END) == 0:
            self._append(jsontext.dump("events", eventlog.VERSION, {}) + "\n")
        self._write_table()
        self._log.info(f"resumed after step {self._resumed_at}")

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.epochs and steps.split == TRAIN:
            more = (
                [""] * len(steps)
                if steps.grad_norm is None
                else [f',"grad_norm":{n}' for n in _numbers(steps.grad_norm)]
            )
            numbered = enumerate(zip(_numbers(steps.loss), _numbers(steps.lr), more, strict=True), steps.first)
            self._append(
                "".join(f'{{"event":"step","step":{n},"loss":{a},"lr":{b}{c}}}\n' for n, (a, b, c) in numbered)
            )
        if (now := time.monotonic()) - self._progress_at >= _SECONDS_BETWEEN_PROGRESS_EVENTS:
            self._progress_at = now
            self._write_progress(run, steps)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        super().on_epoch_end(run, scores)
        self._log.info("  ".join([f"epoch {run.epoch}", *shown(scores, run.scores)]))
        if self._columns != list(self._history):
            self._write_table()
        else:
            with (self._directory / EPOCHS).open("ab") as table:
                table.write(_csv_lines([[run.epoch, *(scores.get(key, math.nan) for key in self._columns)]]))

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        with self._files:
            summary, failure = result.summary(), failure_of(result)
            self._write_end(run, result)
            if result.stop_reason is not None:
                self._log.info(f"stopped: {printable(result.stop_reason)}")
            if failure is not None:
                self._log.info(f"failed: {printable(failure)}")
            self._log.info(f"summary\n{summary}")

    def _write_table(self) -> None:
        """Write all of it, since a new metric changes the header."""
        self._columns = list(self._history)
        rows = zip(self._history.epochs, *self._history.values(), strict=True)
        with replacing(self._directory / EPOCHS) as draft:
            draft.write_bytes(_csv_lines([["epoch", *self._columns], *rows]))

    def _append(self, lines: str) -> None:
        self._events.write(lines.encode())
        self._events.flush()
