"""Progress on standard output: a line for each epoch, validation or set, and in a terminal also a live bar."""

import time

from tqdm import tqdm

from fitkit.base.scores import TRAIN, format_scores, without_aliases
from fitkit.base.text import printable
from fitkit.callbacks.base import Callback
from fitkit.callbacks.display.bar import Bar, terminal_width
from fitkit.callbacks.display.logged_lines import LoggedLines
from fitkit.callbacks.display.notebook import NotebookProgress, in_notebook
from fitkit.records.eta import Pace, clock_time, is_measured, share_done
from fitkit.records.events import Run, Steps, when_compiling
from fitkit.records.logbook import Logged
from fitkit.records.results import Evaluation, FitResult, Scores

_SECONDS_BETWEEN_DRAWS = 0.1


def plain_display() -> Callback:
    """Return the display of `progress=True`: HTML in a notebook, and text anywhere else."""
    return NotebookProgress() if in_notebook() else Progress()


class Progress(Callback):
    """Prints the progress of a fit or an evaluation as text. One bar spans the whole run, unless it is turned off."""

    def __init__(self, *, with_bar: bool = True) -> None:
        self._with_bar = with_bar

    def on_fit_begin(self, run: Run) -> None:
        if run.label:
            print(printable(run.label), flush=True)
        self._step_at_begin = run.step
        self._pace = Pace()
        self._next_draw_at = 0.0
        self._row_began_at = time.perf_counter()
        self._logged = LoggedLines(self._print)
        self._bar = Bar(is_wanted=self._with_bar)
        self._split = TRAIN
        when_compiling(run, self._show_compiling)

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_epoch_begin(self, run: Run) -> None:
        if not run.counts_steps:
            self._row_began_at = time.perf_counter()

    def on_split_begin(self, run: Run, split: str) -> None:
        self._split = split
        if not self._pace.has_begun:
            heading = _fit_heading(run) if run.kind == "fit" else printable(split)
            self._bar.draw(heading, share_done(run, split, 0), ["compiling"])

    def on_steps(self, run: Run, steps: Steps) -> None:
        if not is_measured(run):
            return
        now = time.perf_counter()
        if run.resumed and not self._pace.has_begun:
            epoch = "" if run.counts_steps else f", in epoch {run.epoch}"
            self._print(f"resumed after step {self._step_at_begin}{epoch}")
        self._pace.report(share_done(run, steps.split, steps.done), now)
        if self._bar.is_live and now >= self._next_draw_at:
            self._draw_bar(run, steps)
            self._next_draw_at = now + _SECONDS_BETWEEN_DRAWS

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        if run.kind == "evaluation":
            heading = printable(split)
        elif not is_measured(run):
            heading = f"step {run.step}  {printable(split)}"
        else:
            return  # These scores go on the line of the epoch or of the whole validation.
        self._print("  ".join([heading, *format_scores(scores, run.splits[split].scores)]))

    def on_validation(self, run: Run, scores: Scores) -> None:
        if run.counts_steps:
            self._print_row(run, scores)

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        if not run.counts_steps:
            self._print_row(run, scores)

    def on_log(self, run: Run, logged: Logged) -> None:
        self._logged.add(logged)

    def on_fit_end(self, run: Run, result: FitResult) -> None:
        self._bar.close()
        self._logged.catch_up()
        if result.error is not None:
            return
        if run.resumed and not self._pace.has_begun:
            self._print(f"this fit had already finished, at step {run.step}; its result is from the checkpoint")
        if result.stop_reason is not None:
            self._print(f"stopped at step {run.step}: {printable(result.stop_reason)}")
        self._print(result.summary())

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self._bar.close()
        self._logged.catch_up()
        if result.stop_reason is not None:
            self._print(f"stopped: {printable(result.stop_reason)}")

    def _show_compiling(self, run: Run) -> None:
        if self._pace.has_begun:  # Before the first step, the bar says so already.
            self._bar.draw(_pass_heading(run, self._split), self._pace.share, ["compiling"])
            self._next_draw_at = 0.0

    def _print_row(self, run: Run, scores: Scores) -> None:
        """Print the scores of an epoch or a validation, and the time that it took to get there."""
        self._logged.catch_up()
        now = time.perf_counter()
        line = "  ".join([_fit_heading(run), *format_scores(scores, without_aliases(run.scores, run.named_sets))])
        timed_line = f"{line}  {now - self._row_began_at:.1f}s"
        self._row_began_at = now
        only_time_would_wrap = len(line) <= terminal_width() < len(timed_line)
        self._print(line if only_time_would_wrap else timed_line)

    def _draw_bar(self, run: Run, steps: Steps) -> None:
        split_info = run.splits[steps.split]
        fields = []
        if self._pace.seconds_left is not None and (split_info.steps or run.counts_steps):
            fields.append(f"{clock_time(self._pace.seconds_left)} left")
        elif not run.counts_steps:
            fields.append(f"step {steps.done}")
        fields.append(f"{tqdm.format_sizeof(steps.usage.rows_per_second)} rows/s")
        fields += format_scores(steps.scores, split_info.scores)
        fields += self._logged.newest_numbers()
        self._bar.draw(_pass_heading(run, steps.split), self._pace.share, fields)

    def _print(self, text: str) -> None:
        self._next_draw_at = 0.0  # Printing erases the bar, so the next steps draw it again at once.
        print(text, flush=True)


def _fit_heading(run: Run) -> str:
    unit, number, last = ("step", run.step, run.last_step) if run.counts_steps else ("epoch", run.epoch, run.epochs)
    return f"{unit} {number:>{len(str(last))}}/{last}"


def _pass_heading(run: Run, split: str) -> str:
    if run.kind == "evaluation":
        return printable(split)
    if split == TRAIN:
        return _fit_heading(run)
    return f"{_fit_heading(run)} {printable(split)}"
