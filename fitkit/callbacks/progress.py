"""Progress on standard output: a live bar in a terminal, and a line per epoch everywhere."""

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from fitkit.callbacks.base import Callback
from fitkit.events import TRAIN, Run, ScoreInfo, Steps
from fitkit.results import FitResult, Scores
from fitkit.text import printable

_SECONDS_BETWEEN_DRAWS = 0.1
_COLUMNS_WITHOUT_A_TERMINAL = 160
# A forward pass costs about a third of a training step.
_COST_OF_A_SCORED_ROW = 1 / 3


class _Bar(tqdm):
    monitor_interval = 0  # No helper thread: the bar is redrawn only from the hooks.


class _AboveTheBar:
    """Stands in for standard output during a fit, so that what the program prints does not mix with the bar."""

    def __init__(self, stream: Any, bar: _Bar) -> None:
        self.stream, self._bar = stream, bar
        self.bar_is_drawn, self.in_mid_line = True, False

    def write(self, text: str) -> int:
        if text:
            self.clear_bar()
            self.in_mid_line = not text.endswith("\n")
        return self.stream.write(text)

    def clear_bar(self) -> None:
        if self.bar_is_drawn:
            self.bar_is_drawn = False
            self._bar.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _can_redraw() -> bool:
    if isinstance(sys.stdout, _AboveTheBar):  # Another run has the line.
        return False
    return type(sys.stdout).__module__.startswith("ipykernel") or bool(getattr(sys.stdout, "isatty", bool)())


def _show(scores: Mapping[str, Any], definitions: Mapping[str, ScoreInfo]) -> list[str]:
    return [printable(f"{key} {info.show(scores[key])}") for key, info in definitions.items() if key in scores]


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or _COLUMNS_WITHOUT_A_TERMINAL
    except (AttributeError, OSError, ValueError):
        return _COLUMNS_WITHOUT_A_TERMINAL


def _cost(split: str, rows: int) -> float:
    return rows if split == TRAIN else rows * _COST_OF_A_SCORED_ROW


class Progress(Callback):
    """What `progress=True` shows. The bar spans the whole fit."""

    def on_fit_begin(self, run: Run) -> None:
        epoch_cost = sum(_cost(name, split.rows) for name, split in run.splits.items())
        self._total = epoch_cost * (run.epochs - run.first_epoch + 1)
        self._done = 0.0
        self._first_block: tuple[float, float] | None = None
        self._drawn_at = -_SECONDS_BETWEEN_DRAWS
        self._bar = None
        if _can_redraw():
            layout = "{desc} {percentage:3.0f}%|{bar:8}|{unit}"
            self._bar = _Bar(total=1, file=sys.stdout, leave=False, ncols=1000, nrows=100, bar_format=layout, delay=1)
            self._draw(self._heading(run, run.first_epoch), ["compiling"])
            self._output = sys.stdout = _AboveTheBar(sys.stdout, self._bar)

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch_began = time.perf_counter()

    def on_split_begin(self, run: Run, split: str) -> None:
        self._rows, self._split_began = 0, time.perf_counter()

    def on_steps(self, run: Run, steps: Steps) -> None:
        now = time.perf_counter()
        self._done += _cost(steps.split, steps.rows)
        self._rows += steps.rows
        if self._first_block is None:  # The clock starts here, since compiling says nothing of what is left.
            self._first_block, self._rows, self._split_began = (now, self._done), 0, now
        elif self._bar is not None and not self._output.in_mid_line and now - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            began, done_then = self._first_block
            left = tqdm.format_interval((self._total - self._done) * (now - began) / (self._done - done_then))
            rate = tqdm.format_sizeof(self._rows / (now - self._split_began))
            scores = _show(steps.scores, run.splits[steps.split].scores)
            heading = self._heading(run, run.epoch) + ("" if steps.split == TRAIN else f" {steps.split}")
            self._draw(heading, [f"{left} left", f"{rate} rows/s", *scores])
            self._drawn_at, self._output.bar_is_drawn = now, True

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        seconds = time.perf_counter() - self._epoch_began
        line = "  ".join([self._heading(run, run.epoch), *_show(scores, run.scores)])
        timed = f"{line}  {seconds:.1f}s"
        self._print(line if len(line) <= _columns() < len(timed) else timed)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        if result.stop_reason is not None:
            self._print(f"stopped at step {run.step}: {printable(result.stop_reason)}")
        if self._bar is not None:
            self._output.clear_bar()
            self._bar.close()
            if sys.stdout is self._output:
                sys.stdout = self._output.stream

    @staticmethod
    def _heading(run: Run, epoch: int) -> str:
        return f"epoch {epoch:>{len(str(run.epochs))}}/{run.epochs}"

    def _draw(self, heading: str, fields: list[str]) -> None:
        assert self._bar is not None
        room = _columns() - len(f"{heading} 100%|12345678| ") - 1
        while fields and len(" ".join(fields)) > room:  # Half a number would mislead.
            fields = fields[:-1]
        details = ("  " if len("  ".join(fields)) <= room else " ").join(fields)
        self._bar.n, self._bar.desc, self._bar.unit = min(self._done / self._total, 1), heading, f" {details}"
        self._bar.refresh()

    def _print(self, line: str) -> None:
        self._drawn_at = -_SECONDS_BETWEEN_DRAWS
        print(line, flush=True)
