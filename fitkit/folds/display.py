"""The one progress display of a cross-validation, in place of those of its trainers."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fitkit.base.scores import ScoreInfo, format_scores
from fitkit.base.text import abridged, table
from fitkit.callbacks.base import Callback
from fitkit.callbacks.display.bar import Bar
from fitkit.callbacks.display.dashboard import Dashboard
from fitkit.callbacks.display.notebook import NotebookProgress, in_notebook, progress_bar
from fitkit.callbacks.display.terminal import Progress
from fitkit.folds.result import FoldSummary
from fitkit.records.eta import Pace, clock_time, is_measured, share_done
from fitkit.records.events import Run, Steps, when_compiling
from fitkit.records.results import FitResult, Scores
from fitkit.render.html import card, html_table

_COMPILING = "compiling"
_SECONDS_BETWEEN_DRAWS = 0.25

# A header and its rows.
_Table: TypeAlias = tuple[list[str], list[Sequence[object]]]


class FoldsDisplay:
    """Shows how far the folds have come. It stays silent until some trainer asks for a display. Thread-safe."""

    def __init__(self, folds: int) -> None:
        self._shares = [0.0] * folds
        self._positions: dict[int, str] = {}  # Of the folds that are under way.
        self._scores: dict[int, Scores] = {}  # Of those that are done.
        self._replayed: set[int] = set()
        self._pace = Pace()
        self._began_at = time.perf_counter()
        self._next_draw_at = 0.0
        self._screen: _Terminal | _Notebook | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    @staticmethod
    def replaces(callback: Callback) -> bool:
        """Return whether a callback is one of fitkit's displays."""
        return isinstance(callback, Progress | NotebookProgress | Dashboard)

    def in_place_of_own(self, callbacks: list[Callback], fold: int) -> list[Callback]:
        """Return the callbacks of a fold's fit or evaluation, with one that reports here in place of any display."""
        others = [callback for callback in callbacks if not self.replaces(callback)]
        return others if len(others) == len(callbacks) else [_Reporter(self, fold), *others]

    def report(self, fold: int, position: str, share: float | None = None) -> None:
        """Note where a fold is, in words and as the share of its fit that is done."""
        with self._lock:
            if self._is_closed:
                return
            if self._screen is None:
                self._screen = _Notebook() if in_notebook() else _Terminal()
            starts_compiling = position == _COMPILING and self._positions.get(fold) != _COMPILING
            self._positions[fold] = position
            if share is not None:
                self._shares[fold] = share
                self._pace.report(self._share(), time.perf_counter())
            if starts_compiling or time.perf_counter() >= self._next_draw_at:  # No report may follow for a while.
                self._draw()

    def note_work(self, fold: int, was_replayed: bool) -> None:
        """Note whether a fold's last fit came from its checkpoint, with nothing left to train."""
        with self._lock:
            if was_replayed:
                self._replayed.add(fold)
            else:
                self._replayed.discard(fold)

    def end_fold(self, fold: int, scores: Scores) -> None:
        """Show the scores of a fold that is done."""
        with self._lock:
            self._positions.pop(fold, None)
            self._scores[fold] = scores
            self._shares[fold] = 1.0
            if fold in self._replayed:
                self._pace = Pace()  # A fold that took no time tells nothing of the others.
            if self._screen and not self._is_closed:
                remarks = ["(from its checkpoint)"] if fold in self._replayed else []
                self._screen.add_line("  ".join([f"fold {fold}", *_shown(scores), *remarks]))
                self._draw()

    def close(self, summary: FoldSummary | None) -> None:
        """End with the scores' summary, or with None if the folds were stopped."""
        with self._lock:
            self._is_closed = True
            if self._screen:
                self._positions = dict.fromkeys(self._positions, "stopped")
                seconds = time.perf_counter() - self._began_at
                duration = f"{seconds:.1f} s" if seconds < 60 else clock_time(seconds)
                heading = f"{'stopped with ' if summary is None else ''}{self._heading()}, {duration}"
                if isinstance(self._screen, _Terminal):
                    self._screen.close(heading if summary is None else f"{heading}\n{summary}")
                else:
                    self._screen.draw(heading, self._table(summary))

    def _share(self) -> float:
        return sum(self._shares) / len(self._shares)

    def _heading(self) -> str:
        return f"{len(self._scores)}/{len(self._shares)} folds done"

    def _table(self, summary: FoldSummary | None = None) -> _Table:
        """Return a row for each fold, with a column for each score and a last one for where the fold is."""
        names = list(dict.fromkeys(name for _, scores in sorted(self._scores.items()) for name in scores))

        def cells(scores: Mapping[str, Any]) -> list[str]:
            return [ScoreInfo(name).show(scores[name]) if name in scores else "" for name in names]

        def row(fold: int) -> list[object]:
            position = "" if fold in self._scores else self._positions.get(fold, "not begun")
            return [fold, *cells(self._scores.get(fold, {})), position]

        rows = abridged(len(self._shares), row, keep=min(self._positions, default=None))
        if summary is not None:
            rows += [[key, *cells({name: own[key] for name, own in summary.items()}), ""] for key in ("mean", "std")]
        return ["fold", *names, ""], rows

    def _draw(self) -> None:
        assert self._screen is not None
        left = [] if self._pace.seconds_left is None else [f"{clock_time(self._pace.seconds_left)} left"]
        if isinstance(self._screen, _Terminal):
            positions = [f"fold {fold}: {position}" for fold, position in sorted(self._positions.items())]
            self._screen.draw(self._heading(), self._share(), [*left, *positions])
        else:
            self._screen.draw(" · ".join([self._heading(), *left]), self._table(), progress_bar(self._share()))
        self._next_draw_at = time.perf_counter() + _SECONDS_BETWEEN_DRAWS


class _Terminal:
    """A line for each fold that is done, above one live bar."""

    def __init__(self) -> None:
        self._bar = Bar()

    def draw(self, heading: str, share: float, fields: Sequence[str]) -> None:
        self._bar.draw(heading, share, fields)

    def add_line(self, line: str) -> None:
        print(f"{line}\n", end="", flush=True)  # One write, since other folds may be printing.

    def close(self, last_lines: str) -> None:
        self._bar.close()
        self.add_line(last_lines)


class _Notebook:
    """One output with a row for each fold, updated in place."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, heading: str, folds: _Table, bar: str = "") -> None:
        from IPython.display import display

        header, rows = folds
        alignment = ">" * (len(header) - 1) + "<"
        bundle = {
            "text/html": card("cross-validation", heading, bar + html_table(header, rows, alignment)),
            "text/plain": f"{heading}\n{table(header, rows, alignment)}",
        }
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def add_line(self, line: str) -> None:
        """Do nothing, since the table has a row for the fold."""


class _Reporter(Callback):
    """Tells the display how far one fit of a fold has come."""

    is_observer = True

    def __init__(self, display: FoldsDisplay, fold: int) -> None:
        self._display = display
        self._fold = fold
        self._has_stepped = False

    def on_fit_begin(self, run: Run) -> None:
        self._show_compiling(run)
        when_compiling(run, self._show_compiling)

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.kind == "fit" and is_measured(run):
            self._has_stepped = True
            position = f"step {run.step}/{run.last_step}" if run.counts_steps else f"epoch {run.epoch}/{run.epochs}"
            self._display.report(self._fold, position, share_done(run, steps.split, steps.done))

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._display.note_work(self._fold, was_replayed=run.resumed and not self._has_stepped)

    def _show_compiling(self, run: Run) -> None:
        self._display.report(self._fold, _COMPILING)


def _shown(scores: Scores) -> list[str]:
    return format_scores(scores, {name: ScoreInfo(name) for name in scores})
