"""Progress on standard output: a line for each epoch or evaluated set, and in a terminal also a live bar."""

import time

from tqdm import tqdm

from fitkit.base.scores import TRAIN, format_scores
from fitkit.base.text import printable
from fitkit.callbacks.base import Callback
from fitkit.callbacks.display.bar import Bar, terminal_width
from fitkit.callbacks.display.notebook import NotebookProgress, in_notebook
from fitkit.records.eta import Pace, clock_time, share_done
from fitkit.records.events import Run, Steps
from fitkit.records.results import Evaluation, FitResult, Scores

_SECONDS_BETWEEN_DRAWS = 0.1


def plain_display() -> Callback:
    """Return the display of `progress=True`: HTML in a notebook, and text anywhere else."""
    return NotebookProgress() if in_notebook() else Progress()


class Progress(Callback):
    """Prints the progress of a fit or an evaluation as text. One bar spans the whole run."""

    def on_fit_begin(self, run: Run) -> None:
        if run.label:
            print(printable(run.label), flush=True)
        self._step_at_begin = run.step
        self._pace = Pace()
        self._next_draw_at = 0.0
        self._epoch_began_at = time.perf_counter()
        self._bar = Bar()

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch_began_at = time.perf_counter()

    def on_split_begin(self, run: Run, split: str) -> None:
        if not self._pace.has_begun:
            heading = _epoch_heading(run) if run.kind == "fit" else printable(split)
            self._bar.draw(heading, share_done(run, split, 0), ["compiling"])

    def on_steps(self, run: Run, steps: Steps) -> None:
        if run.is_mid_epoch:  # The bar measures the epoch's own passes.
            return
        now = time.perf_counter()
        if run.resumed and not self._pace.has_begun:
            self._print(f"resumed after step {self._step_at_begin}, in epoch {run.epoch}")
        self._pace.report(share_done(run, steps.split, steps.done), now)
        if self._bar.is_live and now >= self._next_draw_at:
            self._draw_bar(run, steps)
            self._next_draw_at = now + _SECONDS_BETWEEN_DRAWS

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if run.kind == "evaluation":
            heading = printable(split)
        elif run.is_mid_epoch:
            heading = f"step {run.step}  {split}"
        else:
            return  # These scores go on the epoch's line.
        self._print("  ".join([heading, *format_scores(scores, run.splits[split].scores)]))

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        line = "  ".join([_epoch_heading(run), *format_scores(scores, run.scores)])
        timed_line = f"{line}  {time.perf_counter() - self._epoch_began_at:.1f}s"
        only_time_would_wrap = len(line) <= terminal_width() < len(timed_line)
        self._print(line if only_time_would_wrap else timed_line)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._bar.close()
        if result.error is not None:
            return
        if run.resumed and not self._pace.has_begun:
            self._print(f"this fit had already finished, at step {run.step}; its result is from the checkpoint")
        if result.stop_reason is not None:
            self._print(f"stopped at step {run.step}: {printable(result.stop_reason)}")
        self._print(result.summary())

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self._bar.close()
        if result.stop_reason is not None:
            self._print(f"stopped: {printable(result.stop_reason)}")

    def _draw_bar(self, run: Run, steps: Steps) -> None:
        split_info = run.splits[steps.split]
        if self._pace.seconds_left is not None and split_info.steps:
            position = f"{clock_time(self._pace.seconds_left)} left"
        else:
            position = f"step {steps.done}"
        speed = f"{tqdm.format_sizeof(steps.usage.rows_per_second)} rows/s"
        fields = [position, speed, *format_scores(steps.scores, split_info.scores)]
        self._bar.draw(_pass_heading(run, steps.split), self._pace.share, fields)

    def _print(self, text: str) -> None:
        self._next_draw_at = 0.0  # Printing erases the bar, so the next steps draw it again at once.
        print(text, flush=True)


def _epoch_heading(run: Run) -> str:
    digits = len(str(run.epochs))
    return f"epoch {run.epoch:>{digits}}/{run.epochs}"


def _pass_heading(run: Run, split: str) -> str:
    if run.kind == "evaluation":
        return printable(split)
    if split == TRAIN:
        return _epoch_heading(run)
    return f"{_epoch_heading(run)} {printable(split)}"
