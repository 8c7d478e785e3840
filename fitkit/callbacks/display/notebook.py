"""Progress in a notebook: one output of plain HTML, updated in place. It needs no widget and no script."""

import base64
import math
import sys
import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from tqdm import tqdm

from fitkit.base.logged import LoggedValues, show_value
from fitkit.base.scores import TRAIN, VALID_PREFIX, format_scores
from fitkit.base.text import counted, printable, shortened, table
from fitkit.callbacks.base import Callback
from fitkit.history import history_table, shown_rows
from fitkit.records.eta import Pace, clock_time, is_measured, share_done
from fitkit.records.events import Run, Steps, when_compiling
from fitkit.records.logbook import Logged
from fitkit.records.results import Evaluation, FitResult, Scores, table_of_sets
from fitkit.render import svg
from fitkit.render.html import card, html_table, text_block

_MIN_SECONDS_BETWEEN_DRAWS = 0.3
_MAX_SECONDS_BETWEEN_DRAWS = 5.0
# Drawing should take about 1% of the time, so the next draw waits for 100 times as long as the last one took.
_WORK_TO_DRAW_RATIO = 100
_LOGGED_HEADER = ("logged", "step", "last", "lowest", "highest")
_LONGEST_PLAIN_TEXT = 200


class _DisplayHandle(Protocol):
    """IPython's handle on an output that can be replaced."""

    def update(self, bundle: dict[str, str], *, raw: bool) -> None: ...


def in_notebook() -> bool:
    """Return whether this process is the kernel of a front end that shows HTML."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_ipython is None:
        return False
    shell = get_ipython()
    # Spyder's console has a kernel too, but shows no HTML.
    return hasattr(shell, "kernel") and "Spyder" not in type(shell).__name__


class NotebookProgress(Callback):
    """Shows a progress bar, a table of scores, the newest logged values and, for a fit, a chart of the loss."""

    def on_fit_begin(self, run: Run) -> None:
        self._pace = Pace()
        self._handle: _DisplayHandle | None = None
        self._began_at = time.perf_counter()
        self._next_draw_at = self._began_at
        self._scores_by_split: dict[str, Scores] = {}
        self._resume_remarks = [f"resumed after step {run.step}"] if run.resumed else []
        self._outcome: tuple[str, list[str]] | None = None
        self._draw(run, _position(run), [*self._resume_remarks, "compiling"] if run.kind == "fit" else [])
        when_compiling(run, self._show_compiling)

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_steps(self, run: Run, steps: Steps) -> None:
        if not is_measured(run):
            return
        now = time.perf_counter()
        is_due = not self._pace.has_begun or now >= self._next_draw_at
        self._pace.report(share_done(run, steps.split, steps.done), now)
        if not is_due:
            return
        remarks = []
        if self._pace.seconds_left is not None:
            remarks.append(f"{clock_time(self._pace.seconds_left)} left")
        remarks.append(f"{tqdm.format_sizeof(steps.usage.rows_per_second)} rows/s")
        scores = format_scores(steps.scores, run.splits[steps.split].scores)
        remarks.append(f"{steps.split}: {', '.join(scores)}")
        self._draw(run, _position(run), remarks)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        self._scores_by_split[split] = scores

    def on_log(self, run: Run, logged: Logged) -> None:
        if self._outcome is not None:  # A later callback has logged in its last hook.
            self._draw(run, *self._outcome, is_last=True)

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        title, remarks = _describe_outcome(run, result)
        if run.resumed and not self._pace.has_begun and result.error is None:
            remarks.append("this fit had already finished; its result is from the checkpoint")
        else:
            work = _describe_work(run, seconds=time.perf_counter() - self._began_at)
            remarks = [work, *self._resume_remarks, *remarks]
        self._outcome = title, remarks
        self._draw(run, title, remarks, is_last=True)

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self.on_fit_end(run, result)

    def _show_compiling(self, run: Run) -> None:
        if self._pace.has_begun or run.kind != "fit":  # Before its first step, a fit says so already.
            self._draw(run, _position(run), ["compiling"])
            self._next_draw_at = 0.0

    def _draw(self, run: Run, title: str, remarks: list[str], *, is_last: bool = False) -> None:
        from IPython.display import display

        began_at = time.perf_counter()
        bundle = self._render(run, title, remarks, is_last=is_last)
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
        now = time.perf_counter()
        pause = min(_WORK_TO_DRAW_RATIO * (now - began_at), _MAX_SECONDS_BETWEEN_DRAWS)
        self._next_draw_at = now + max(pause, _MIN_SECONDS_BETWEEN_DRAWS)

    def _render(self, run: Run, title: str, remarks: list[str], *, is_last: bool) -> dict[str, str]:
        """Return the output as HTML and as plain text, keyed by MIME type."""
        if run.label:
            title = f"{run.label}: {title}"
        numbers = _logged_numbers(run.history.logged)
        numbers_table = html_table(_LOGGED_HEADER, numbers, align="<") if numbers else ""
        if run.kind == "fit":
            header, rows = history_table(run.history, run.scores, _best(run))
            scores = html_table(header, rows, bold=_best(run)) if rows else ""
            panels = f"<div>{_chart(run, is_last=is_last)}</div><div>{scores}{numbers_table}</div>"
        else:
            header, rows = table_of_sets(self._scores_by_split, run.definitions)
            panels = html_table(header, rows, align="<", bold=run.best_epoch) if rows else ""
            panels += numbers_table

        body = "" if is_last else progress_bar(self._pace.share)
        body += f'<div style="display:flex;flex-wrap:wrap;column-gap:16px;margin-top:4px">{panels}</div>'
        text = printable(", ".join([title, *remarks]))
        if rows:
            text += "\n" + table(header, rows, ">" * len(header))
        if numbers:
            text += "\n" + table(_LOGGED_HEADER, numbers, "<>>>>")
        for name, pairs in run.history.logged.items():
            step, value = pairs[-1]
            if isinstance(value, str):
                body += text_block(f"{name} at step {step:,}", value)
                text += "\n" + shortened(f"{name} at step {step:,}: {value}", _LONGEST_PLAIN_TEXT)
        return {"text/html": card(title, " · ".join(remarks), body), "text/plain": text}


def steps_per_epoch(run: Run) -> int:
    """Return the length of a fit's epochs. For a stream that does not tell it, this is the mean so far."""
    if known := run.splits[TRAIN].steps:
        return known
    steps_done = run.step + 1 - run.first_step
    return steps_done // max(1, len(run.history.epochs))


def _position(run: Run) -> str:
    if run.kind == "evaluation":
        return "evaluating"
    if run.counts_steps:
        return f"step {run.step:,}/{run.last_step:,}"
    return f"epoch {max(run.epoch, run.first_epoch)}/{run.epochs}"


def _best(run: Run) -> int | None:
    return run.best_step if run.counts_steps else run.best_epoch


def _logged_numbers(logged: LoggedValues) -> list[Sequence[object]]:
    """Return a row of a table for each name whose newest value is a number."""
    rows: list[Sequence[object]] = []
    for name, pairs in logged.items():
        step, last = pairs[-1]
        if not isinstance(last, str):
            numbers = [value for _, value in pairs if not isinstance(value, str) and not math.isnan(value)] or [last]
            rows.append([name, step, *map(show_value, (last, min(numbers), max(numbers)))])
    return rows


def _describe_outcome(run: Run, result: FitResult | Evaluation) -> tuple[str, list[str]]:
    """Return the title and the remarks that say how a run ended."""
    if isinstance(result.error, KeyboardInterrupt):
        remarks = ["the model can go on training"] if run.kind == "fit" else []
        return "interrupted", remarks
    if result.error is not None:
        return "failed", [type(result.error).__name__]
    if result.stop_reason is not None:
        return "stopped", [result.stop_reason]
    title = "done" if run.kind == "fit" else "evaluated"
    return title, []


def _describe_work(run: Run, seconds: float) -> str:
    duration = f"{seconds:.1f} s" if seconds < 60 else clock_time(seconds)
    if run.kind == "evaluation":
        return duration
    if run.counts_steps:
        return f"step {run.step:,}, {duration}"
    return f"{counted(len(run.history.epochs), 'epoch')}, step {run.step:,}, {duration}"


def progress_bar(share: float) -> str:
    """Return a bar that is filled to `share`, as HTML."""
    return (
        '<div style="max-width:840px;margin:6px 0;border-radius:3px;background:rgba(128,128,128,.25)">'
        f'<div style="width:{share:.1%};height:6px;border-radius:3px;background:#2b8cde"></div></div>'
    )


def _chart(run: Run, *, is_last: bool) -> str:
    """Return the chart of a fit's losses as HTML, or "" if there is nothing to draw yet."""
    rows = shown_rows(run.history)
    keys = [f"{name}_loss" for name in run.named_sets] or [f"{VALID_PREFIX}loss"]
    chart = svg.loss_chart(
        run.history.steps["loss"],
        steps_per_unit=1 if run.counts_steps else max(1, steps_per_epoch(run)),
        x_range=_x_range(run, is_last=is_last),
        unit="step" if run.counts_steps else "epoch",
        validations={key: (np.array(rows.numbers), np.array(rows.columns[key])) for key in keys if key in rows.columns},
        best=_best(run),
    )
    if not chart or not is_last:
        return chart
    # Viewers strip inline SVG from a notebook that they do not trust, so the chart that is kept is an image.
    # The earlier ones are inline, because an image flickers when it is replaced.
    source = f"data:image/svg+xml;base64,{base64.b64encode(chart.encode()).decode()}"
    return f'<img src="{source}" width="{svg.WIDTH}" height="{svg.HEIGHT}" alt="loss curves">'


def _x_range(run: Run, *, is_last: bool) -> tuple[int, int]:
    """Return the ends of the chart's axis of epochs or steps."""
    if run.last_step is None:
        start, now, end = run.first_epoch - 1, run.epoch, run.epochs
    else:
        start, now, end = run.first_step - 1, run.step, run.last_step
    begun = max(now - start, 1)
    if is_last:
        return start, start + begun
    # The axis doubles as needed, so that the start of a long fit is not squeezed into a line.
    next_power_of_two = 1 << begun.bit_length()
    return start, min(end, start + next_power_of_two)
