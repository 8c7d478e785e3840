"""What is known of a run from its events so far."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fitkit.base.run_files import CHECKPOINTS, checkpoints_in
from fitkit.base.scores import TRAIN, VALID, ScoreInfo, scores_from_json
from fitkit.base.text import printable
from fitkit.dashboard.series import Series
from fitkit.history import History, add_epoch, history_from_json
from fitkit.records.eta import Pace, share_done
from fitkit.records.events import Run, SplitInfo
from fitkit.records.summary import Summary, summarize

RATE, SPEED, MEMORY, DEVICE_MEMORY = "lr", "rows/s", "memory MB", "device MB"
_MEASURES = {RATE: ".3g", SPEED: ",.0f", MEMORY: ",.0f", DEVICE_MEMORY: ",.0f"}
_EPOCHS_FOR_A_CURVE = 4

Event = dict[str, Any]


class RunView:
    """`outcome` is "running", "finished", "stopped", "failed", "interrupted" or "died"; None before the first event."""

    def __init__(self, directory: Path | None = None) -> None:
        self.name, self.directory = "", directory
        self.reset()

    def reset(self) -> None:
        self.run, self.pace, self.history = Run(None), Pace(), History()
        self.outcome: str | None = None
        self.reason: str | None = None
        self.split: str | None = None
        self.done = 0
        self._end_of_fit: tuple[str, str | None] = "finished", None
        self.definitions: dict[str, ScoreInfo] = {}
        self.latest: dict[str, dict[str, Any]] = defaultdict(dict)
        self.tests: dict[str, tuple[int, dict[str, Any]]] = {}
        self.checkpoint: int | None = None
        self._ends: dict[tuple[str, str], Series] = defaultdict(Series)
        self._running: dict[tuple[str, str], Series] = defaultdict(Series)

    def feed(self, events: Iterable[Event]) -> None:
        steps: list[Event] = []
        for event in events:
            if event["event"] == "step":
                steps.append(event)
                continue
            self._add_single_steps(steps)
            if handle := getattr(self, f"_on_{event['event']}", None):
                handle(event)
        self._add_single_steps(steps)

    def _add_single_steps(self, steps: list[Event]) -> None:
        if steps:
            self._add_steps(steps[0]["step"], *(np.array([float(s[key]) for s in steps]) for key in ("loss", "lr")))
            steps.clear()

    def _on_steps(self, event: Event) -> None:
        self._add_steps(event["first"], *(np.frombuffer(base64.b64decode(event[k]), "<f4") for k in ("loss", "lr")))

    def _add_steps(self, first: int, losses: np.ndarray, rates: np.ndarray) -> None:
        numbers = np.arange(first, first + len(losses))
        self._running["loss", TRAIN].add(numbers, losses)
        self._running[RATE, TRAIN].add(numbers, rates)
        self.run.step = first + len(losses) - 1
        self.done += len(losses) if self.split == TRAIN else 0
        if not math.isnan(rates[-1]):
            self.latest[""][RATE] = float(rates[-1])

    def _on_begin(self, event: Event) -> None:
        is_fit = event["kind"] == "fit"
        if is_fit and event["first_epoch"] <= max(self.history.epochs, default=0):  # Another trainer's.
            self.reset()
        splits = {
            name: SplitInfo(info["rows"], info["steps"], {k: ScoreInfo(**score) for k, score in info["scores"].items()})
            for name, info in event["splits"].items()
        }
        run = self.run
        run.model, run.label, run.splits, run.epochs = event["model"], event["label"], splits, event.get("epochs", 0)
        if is_fit:
            run.step, run.best_epoch = event["step"], None
            run.epoch = run.first_epoch = event["first_epoch"]
        self.definitions |= run.definitions
        self.outcome, self.reason, self.split, self.pace = "running", None, None, Pace()
        self.directory = Path(event["directory"]) if event.get("directory") else self.directory

    def _on_split_begin(self, event: Event) -> None:
        self.outcome, self.split, self.done = "running", event["split"], 0
        self.run.epoch = event["epoch"] if self.run.epochs else self.run.epoch

    def _on_progress(self, event: Event) -> None:
        self.outcome, self.split, self.done = "running", event["split"], event["done"]
        if self.run.epochs:
            self.run.epoch = event.get("epoch", self.run.epoch)
            self.run.best_epoch = event.get("best_epoch", self.run.best_epoch)
        self.pace.report(self.share, event["time"])
        scores, trains = scores_from_json(event["scores"]), self.split == TRAIN and self.run.epochs
        self.latest[event["split"]] |= scores
        megabytes = {MEMORY: event["memory"], DEVICE_MEMORY: event["device_memory"]}
        usage = {SPEED: event["rows_per_second"], **{k: v / 1e6 for k, v in megabytes.items() if v is not None}}
        self.latest[""] |= usage
        running = {name: value for name, value in scores.items() if trains and name != "loss"}
        self._add(self._running, event["split"], running | usage)

    def _on_split_end(self, event: Event) -> None:
        split, scores = event["split"], scores_from_json(event["scores"])
        self.latest[split] = scores
        self.done = (split == self.split and self.run.splits[split].steps) or self.done
        if split == TRAIN and self.done:  # A stream's first pass tells its length.
            self.run.splits = {**self.run.splits, split: replace(self.run.splits[split], steps=self.done)}
        self._add(self._ends, split, scores, event.get("step"))
        if not self.run.epochs:
            self.tests[split] = (self.run.epoch, scores)

    def _on_epoch_end(self, event: Event) -> None:
        add_epoch(self.history, event["epoch"], scores_from_json(event["scores"]))
        self.run.best_epoch = event.get("best_epoch", self.run.best_epoch)
        if self.split is not None:
            self.pace.report(self.share, event["time"])

    def _on_history(self, event: Event) -> None:
        self.history = history_from_json(event)

    def _on_end(self, event: Event) -> None:
        error, self.reason = event["error"], event["error"] or event["stop_reason"]
        if error and error.startswith(("KeyboardInterrupt", "Terminated")):
            self.outcome, self.reason = "interrupted", None
        else:
            self.outcome = "failed" if error else "finished" if self.reason is None else "stopped"
        if self.run.epochs:
            self.run.step, self.run.best_epoch = event["step"], event["best_epoch"]
            self._end_of_fit = self.outcome, self.reason
        elif self.outcome == "finished":  # An evaluation does not finish a fit that was stopped.
            self.outcome, self.reason = self._end_of_fit

    def _add(self, into: dict[Any, Series], split: str, values: dict[str, Any], step: int | None = None) -> None:
        for name, value in values.items():
            if not isinstance(value, str):
                into[name, split].add(step or self.run.step, value)

    def look_for_checkpoints(self) -> bool:
        """Return whether there is a new one."""
        found = checkpoints_in(self.directory / CHECKPOINTS) if self.directory else []
        steps = [entry.step for entry in found if not entry.is_set_aside]
        before, self.checkpoint = self.checkpoint, steps[-1] if steps else None
        return before != self.checkpoint

    @property
    def share(self) -> float:
        if self.outcome == "finished" or self.split is None:
            return float(self.outcome == "finished")
        return share_done(self.run, self.split, self.done)

    @property
    def activity(self) -> str:
        if self.outcome != "running" or self.split is None:
            return "starting" if self.outcome in (None, "running") else str(self.outcome)
        return {TRAIN: "training", VALID: "validating"}[self.split] if self.run.epochs else f"testing {self.split}"

    def metrics(self) -> list[str]:
        """The names of all that has numbers to plot."""
        plotted = {name for table in (self._ends, self._running) for (name, _), series in table.items() if series.count}
        return [name for name in dict.fromkeys(["loss", *self.definitions, *_MEASURES]) if name in plotted | {"loss"}]

    def curves(self, metric: str, *, by_epoch: bool = False, recent: bool = False) -> dict[str, Series]:
        """By split. A running score stands in for the epochs' own while there are few of them."""
        found = {}
        for split in self.latest.keys() | {TRAIN}:
            ends, running = (table.get((metric, split), Series()) for table in (self._ends, self._running))
            is_detailed = recent or metric == "loss" or ends.count < _EPOCHS_FOR_A_CURVE
            found[split] = running if running.count and (not ends.count or (is_detailed and not by_epoch)) else ends
        return {split: found[split] for split in self.splits() if found[split].count}

    def splits(self) -> list[str]:
        return [split for split in dict.fromkeys([TRAIN, *self.latest]) if split]

    def show(self, metric: str, value: Any) -> str:
        info = self.definitions.get(metric) or ScoreInfo(metric, format=_MEASURES.get(metric, ".4f"))
        return printable(info.show(value))

    def summary(self) -> Summary:
        return summarize(self.run.model, self.history, self.run.best_epoch, self.tests, self.definitions)
