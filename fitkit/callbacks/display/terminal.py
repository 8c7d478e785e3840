"""Progress on standard output: a live bar in a terminal, and a line per epoch or set everywhere."""

import time

from tqdm import tqdm

from fitkit.base.scores import TRAIN, shown
from fitkit.base.text import printable
from fitkit.callbacks.base import Callback
from fitkit.callbacks.display.bar import Bar, columns
from fitkit.callbacks.display.notebook import NotebookProgress, in_notebook
from fitkit.records.eta import Pace, clock_time, share_done
from fitkit.records.events import Run, Steps
from fitkit.records.results import Evaluation, FitResult, Scores

_SECONDS_BETWEEN_DRAWS = 0.1


def _heading(run: Run, epoch: int) -> str:
    return f"epoch {epoch:>{len(str(run.epochs))}}/{run.epochs}"


class Progress(Callback):
    """What `progress=True` shows. The bar spans the whole fit or evaluation."""

    def on_fit_begin(self, run: Run) -> None:
        if run.label:
            print(printable(run.label), flush=True)
        self._resumed_at = run.step if run.resumed else None
        self._pace = Pace()
        self._drawn_at = -_SECONDS_BETWEEN_DRAWS
        self._epoch_began = time.perf_counter()
        self._bar = Bar()

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch_began = time.perf_counter()

    def on_split_begin(self, run: Run, split: str) -> None:
        if not self._pace.has_begun:
            heading = _heading(run, run.epoch) if run.epochs else printable(split)
            self._bar.draw(heading, share_done(run, split, 0), ["compiling"])

    def on_steps(self, run: Run, steps: Steps) -> None:
        now, pace = time.perf_counter(), self._pace
        if run.resumed and not pace.has_begun:
            self._print(f"resumed after step {self._resumed_at}, in epoch {run.epoch}")
        pace.report(share_done(run, steps.split, steps.done), now)
        if self._bar.is_live and now - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            is_timed = pace.seconds_left is not None and run.splits[steps.split].steps
            left = f"{clock_time(pace.seconds_left or 0)} left" if is_timed else f"step {steps.done}"
            rate = tqdm.format_sizeof(steps.usage.rows_per_second)
            parts = [_heading(run, run.epoch)] if run.epochs else []
            parts += [] if run.epochs and steps.split == TRAIN else [printable(steps.split)]
            scores = shown(steps.scores, run.splits[steps.split].scores)
            self._bar.draw(" ".join(parts), pace.share, [left, f"{rate} rows/s", *scores])
            self._drawn_at = now

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if not run.epochs or run.is_mid_epoch:
            name = f"step {run.step}  {split}" if run.epochs else printable(split)
            self._print("  ".join([name, *shown(scores, run.splits[split].scores)]))

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        line = "  ".join([_heading(run, run.epoch), *shown(scores, run.scores)])
        timed = f"{line}  {time.perf_counter() - self._epoch_began:.1f}s"
        self._print(line if len(line) <= columns() < len(timed) else timed)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._bar.close()
        if result.error is None:
            if run.resumed and not self._pace.has_begun:
                self._print(f"this fit had already finished, at step {run.step}; its result is from the checkpoint")
            if result.stop_reason is not None:
                self._print(f"stopped at step {run.step}: {printable(result.stop_reason)}")
            self._print(result.summary())

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self._bar.close()
        if result.stop_reason is not None:
            self._print(f"stopped: {printable(result.stop_reason)}")

    def _print(self, text: str) -> None:
        self._drawn_at = -_SECONDS_BETWEEN_DRAWS
        print(text, flush=True)


def plain_display() -> Callback:
    return NotebookProgress() if in_notebook() else Progress()
