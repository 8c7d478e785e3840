"""Progress in a notebook: one output of plain HTML, updated in place. It needs no widget and no script."""

import base64
import sys
import time
from typing import Any

from tqdm import tqdm

from fitkit.base.scores import TRAIN, shown
from fitkit.base.text import counted, printable, table
from fitkit.callbacks.base import Callback
from fitkit.history import history_table
from fitkit.records.eta import Pace, clock_time, share_done
from fitkit.records.events import Run, Steps
from fitkit.records.results import Evaluation, FitResult, Scores, table_of_sets
from fitkit.render.html import card, html_table
from fitkit.render.svg import HEIGHT, WIDTH, loss_chart

_SECONDS_BETWEEN_DRAWS = 0.3
_WORK_PER_DRAWING = 100


def in_notebook() -> bool:
    """Spyder's console has a kernel too, but shows no HTML."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", bool)()
    return hasattr(shell, "kernel") and "Spyder" not in type(shell).__name__


class NotebookProgress(Callback):
    def on_fit_begin(self, run: Run) -> None:
        self._pace = Pace()
        self._output: Any = None
        self._began = self._next_draw = time.perf_counter()
        self._sets: dict[str, Scores] = {}
        self._resumed = [f"resumed after step {run.step}"] if run.resumed else []
        if run.epochs:
            self._draw(run, f"epoch {max(run.epoch, run.first_epoch)}/{run.epochs}", [*self._resumed, "compiling"])
        else:
            self._draw(run, "evaluating", [])

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_steps(self, run: Run, steps: Steps) -> None:
        now, is_first = time.perf_counter(), not self._pace.has_begun
        self._pace.report(share_done(run, steps.split, steps.done), now)
        if is_first or now >= self._next_draw:
            left = [] if self._pace.seconds_left is None else [f"{clock_time(self._pace.seconds_left)} left"]
            rate = f"{tqdm.format_sizeof(steps.usage.rows_per_second)} rows/s"
            scores = shown(steps.scores, run.splits[steps.split].scores)
            title = f"epoch {run.epoch}/{run.epochs}" if run.epochs else "evaluating"
            self._draw(run, title, [*left, rate, f"{steps.split}: {', '.join(scores)}"])

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        self._sets[split] = scores

    def on_fit_end(self, run: Run, result: FitResult | Evaluation) -> None:
        if isinstance(result.error, KeyboardInterrupt):
            title, remarks = "interrupted", ["the model can go on training"] if run.epochs else []
        elif result.error is not None:
            title, remarks = "failed", [type(result.error).__name__]
        else:
            done = "done" if run.epochs else "evaluated"
            title, remarks = (done, []) if result.stop_reason is None else ("stopped", [result.stop_reason])
        if run.resumed and not self._pace.has_begun and result.error is None:
            remarks.append("this fit had already finished; its result is from the checkpoint")
        else:
            work = f"{counted(len(run.history.epochs), 'epoch')}, step {run.step:,}, " if run.epochs else ""
            seconds = time.perf_counter() - self._began
            remarks = [work + (f"{seconds:.1f} s" if seconds < 60 else clock_time(seconds)), *self._resumed, *remarks]
        self._draw(run, title, remarks, is_last=True)

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self.on_fit_end(run, result)

    def _draw(self, run: Run, title: str, remarks: list[str], *, is_last: bool = False) -> None:
        from IPython.display import display

        began, title = time.perf_counter(), f"{run.label}: {title}" if run.label else title
        if run.epochs:
            header, rows = history_table(run.history, run.scores, run.best_epoch)
        else:
            header, rows = table_of_sets(self._sets, run.definitions)
        scores = html_table(header, rows, "" if run.epochs else "<", bold=run.best_epoch) if rows else ""
        panels = f"<div>{_chart(run, is_last)}</div><div>{scores}</div>" if run.epochs else scores
        body = "" if is_last else _bar(self._pace.share)
        body += f'<div style="display:flex;flex-wrap:wrap;column-gap:16px;margin-top:4px">{panels}</div>'
        text = printable(", ".join([title, *remarks])) + (f"\n{table(header, rows, '>' * len(header))}" if rows else "")
        bundle = {"text/html": card(title, " · ".join(remarks), body), "text/plain": text}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
        now = time.perf_counter()
        self._next_draw = now + max(_SECONDS_BETWEEN_DRAWS, _WORK_PER_DRAWING * min(now - began, 0.05))


def _bar(share: float) -> str:
    return (
        '<div style="max-width:840px;margin:6px 0;border-radius:3px;background:rgba(128,128,128,.25)">'
        f'<div style="width:{share:.1%};height:6px;border-radius:3px;background:#2b8cde"></div></div>'
    )


def _chart(run: Run, is_last: bool) -> str:
    before = run.first_epoch - 1
    begun = max(run.epoch - before, 1)
    # The axis doubles as needed, so that the start of a long fit is not squeezed into a line.
    last = before + begun if is_last else min(run.epochs, before + (1 << begun.bit_length()))
    steps = run.splits[TRAIN].steps or max(1, (run.step + 1 - run.first_step) // max(1, len(run.history.epochs)))
    chart = loss_chart(run.history, steps, (before, last), run.best_epoch)
    if not (chart and is_last):
        return chart
    # Viewers strip inline SVG from a notebook that they do not trust, while an image flickers when it is replaced.
    source = f"data:image/svg+xml;base64,{base64.b64encode(chart.encode()).decode()}"
    return f'<img src="{source}" width="{WIDTH}" height="{HEIGHT}" alt="loss curves">'
