"""Turning hooks into the JSON events that a run's log and the dashboard share."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict

from fitkit.base import eventlog
from fitkit.base.jsontext import JsonValue
from fitkit.base.scores import ScoreValue, score_to_json
from fitkit.callbacks.base import Callback
from fitkit.records.eta import is_measured
from fitkit.records.events import Run, Steps
from fitkit.records.logbook import Logged
from fitkit.records.results import Evaluation, FitResult, Scores


def scores_to_json(scores: Mapping[str, ScoreValue]) -> dict[str, JsonValue]:
    """Return the scores as an event holds them, in which text and numbers stay apart."""
    return {name: score_to_json(value) for name, value in scores.items()}


def failure_of(result: FitResult | Evaluation) -> str | None:
    """Return the result's error in words, if it has one."""
    return None if result.error is None else f"{type(result.error).__name__}: {result.error}"


def _has_validation_event(run: Run) -> bool:
    """Return whether the current validation has more to tell than one "split_end" or "epoch_end" event holds."""
    return run.counts_steps or (run.is_mid_epoch and bool(run.named_sets))


def _best_of(run: Run) -> dict[str, int | None]:
    """Return the fields that say which is the best epoch, and in a fit that is counted in steps the best step."""
    best = {"best_epoch": run.best_epoch}
    return best | {"best_step": run.best_step} if run.counts_steps else best


class EventSource(Callback):
    """Turns hooks into lines of JSON. A subclass says, in `_append`, where the lines go."""

    def _append(self, lines: str) -> None:
        """Deliver whole lines, each with its line break."""
        raise NotImplementedError

    def _write(self, event: str, **fields: object) -> None:
        """Deliver one event. `eventlog.as_line` ends the object, after adding the time and a checksum."""
        text = json.dumps({"event": event, **fields}, separators=(",", ":"))
        self._append(eventlog.as_line(text.removesuffix("}"), time.time()))

    def _write_begin(self, run: Run, **extra_fields: object) -> None:
        span = {"first_epoch": run.first_epoch, "epochs": run.epochs} if run.kind == "fit" else {"epoch": run.epoch}
        if run.last_step is not None:
            span |= {"first_step": run.first_step, "last_step": run.last_step}
        if run.named_sets:
            extra_fields["named_sets"] = run.named_sets
        splits = {name: asdict(split) for name, split in run.splits.items()}
        self._write(
            "begin",
            kind=run.kind,
            label=run.label,
            model=run.model,
            **span,
            step=run.step,
            splits=splits,
            **extra_fields,
        )

    def _write_progress(self, run: Run, steps: Steps) -> None:
        self._write(
            "progress",
            split=steps.split,
            done=steps.done,
            epoch=run.epoch,
            **_best_of(run),
            scores=scores_to_json(steps.scores),
            **asdict(steps.usage),
        )

    def _write_end(self, run: Run, result: FitResult | Evaluation) -> None:
        self._write(
            "end",
            step=run.step,
            stop_reason=result.stop_reason,
            error=failure_of(result),
            **_best_of(run),
            summary=result.summary(),
        )

    def on_split_begin(self, run: Run, split: str) -> None:
        if is_measured(run):
            self._write("split_begin", split=split, epoch=run.epoch)

    def on_split_end(self, run: Run, split: str, scores: Scores) -> None:
        step_if_mid_epoch = {"step": run.step} if run.is_mid_epoch and not _has_validation_event(run) else {}
        self._write("split_end", split=split, epoch=run.epoch, **step_if_mid_epoch, scores=scores_to_json(scores))

    def on_validation(self, run: Run, scores: Scores) -> None:
        if _has_validation_event(run):
            self._write(
                "validation", step=run.step, epoch=run.epoch, best_step=run.best_step, scores=scores_to_json(scores)
            )

    def on_epoch_end(self, run: Run, scores: Scores) -> None:
        self._write(
            "epoch_end", epoch=run.epoch, step=run.step, best_epoch=run.best_epoch, scores=scores_to_json(scores)
        )

    def on_log(self, run: Run, logged: Logged) -> None:
        self._write("logged", step=logged.step, **_best_of(run), values=scores_to_json(logged.values))

    def on_evaluate_begin(self, run: Run) -> None:
        self.on_fit_begin(run)

    def on_evaluate_end(self, run: Run, result: Evaluation) -> None:
        self.on_fit_end(run, result)  # type: ignore[arg-type]
