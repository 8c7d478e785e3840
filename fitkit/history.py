"""Scores by epoch, and loss and rate by step."""

import base64
import copy
import math
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.base.arguments import known_name, nearest_first
from fitkit.base.eventlog import describe_damage, log_in, read_events
from fitkit.base.extras import optional
from fitkit.base.scores import VALID_PREFIX, ScoreInfo
from fitkit.base.text import abridged, counted
from fitkit.errors import warn
from fitkit.render.html import card, html_table
from fitkit.render.plots.training import plot_history


class StepHistory(Mapping[str, np.ndarray]):
    """`"loss"` and `"lr"` of every training step, and on request `"grad_norm"`, kept in four bytes each."""

    def __init__(self) -> None:
        self._columns = {"loss": array("f"), "lr": array("f")}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._columns:
            raise KeyError(f"Steps have no {name!r}. They have {nearest_first(name, self)}.")
        return np.array(self._columns[name], np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, StepHistory)
            and self.keys() == other.keys()
            and all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)
        )

    def __repr__(self) -> str:
        return f"StepHistory(loss and lr of {self._count:,} steps)"

    @property
    def _count(self) -> int:
        return len(self._columns["loss"])

    def _extend(self, loss: Any, lr: Any, grad_norm: Any = None) -> None:
        if grad_norm is not None and "grad_norm" not in self._columns:
            self._columns["grad_norm"] = array("f", [math.nan]) * self._count
        for column, values in zip(self._columns.values(), (loss, lr, grad_norm), strict=False):
            column.frombytes(np.asarray(np.full(len(loss), np.nan) if values is None else values, np.float32).tobytes())

    def _add_logged(self, event: Mapping[str, Any], *, after_damage: bool) -> None:
        """Add a "step" event. After damage to the log, NaN stands for the steps that are missing before it."""
        if after_damage and (missing := event["step"] - 1 - self._count) > 0:
            self._extend(np.full(missing, np.nan), None)
        if "grad_norm" in event and "grad_norm" not in self._columns:
            self._columns["grad_norm"] = array("f", [math.nan]) * self._count
        for name, column in self._columns.items():
            column.append(float(event.get(name, math.nan)))

    def _keep_first(self, count: int) -> None:
        for column in self._columns.values():
            del column[count:]


class History(Mapping[str, list[Any]]):
    """One value per finished epoch for each of `"loss"`, `"val_loss"`, the metrics and `"lr"`.

    `epochs` has the epochs' numbers and `steps` the loss and rate of each step. A metric that was added
    later is NaN for the epochs before. `validations` has, by step, the scores that `validate_every_steps` asked for.
    """

    def __init__(self) -> None:
        self.epochs: list[int] = []
        self.steps = StepHistory()
        self._columns: dict[str, list[Any]] = {}
        self.validations: dict[int, dict[str, Any]] = {}
        self._chosen_epoch: int | None = None

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._columns:
            held = f"It has {nearest_first(name, self)}" if self._columns else "No epoch has ended yet"
            raise KeyError(f"The history has no {name!r}. {held}.")
        return list(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return dict(self) == other
        return (self.steps, self._scores_as_json()) == (other.steps, other._scores_as_json())

    def __repr__(self) -> str:
        return f"History(epochs={len(self.epochs)}, steps={self.steps._count}, keys={list(self)})"

    def _repr_html_(self) -> str:
        best = self._best_epoch()
        remark = f"{counted(len(self.epochs), 'epoch')}, {counted(self.steps._count, 'step')}"
        return card(
            "History", remark + (f", best {best}" if best else ""), html_table(*self._table({}, best), bold=best)
        )

    def to_pandas(self) -> Any:
        """A frame with a row for each epoch."""
        pandas = optional("pandas", "pandas")
        return pandas.DataFrame(self._columns, index=pandas.Index(self.epochs, name="epoch"))

    def plot(self, *names: str, ax: Any = None) -> Any:
        """Draw a panel for the loss, each numeric metric and the rate, or for those named, and return the axes.

        The best epoch is marked: the fit's own, or in a trainer's whole history that of the lowest validation loss.
        """
        if not self.epochs:
            raise ValueError("No epoch has ended yet, so there is nothing to plot. Fit first.")
        numeric = {key: column for key, column in self._columns.items() if not any(isinstance(v, str) for v in column)}
        known = sorted(dict.fromkeys(key.removeprefix(VALID_PREFIX) for key in numeric), key="lr".__eq__)
        chosen = [known_name("score", str(name).removeprefix(VALID_PREFIX), known) for name in names] or known
        return plot_history(ax, chosen, self.epochs, numeric, self.steps["lr"], self._best_epoch())

    def _best_epoch(self) -> int | None:
        losses = zip(self._columns.get("val_loss", ()), self.epochs, strict=False)
        return self._chosen_epoch or min((pair for pair in losses if pair[0] < math.inf), default=(0, None))[1]

    def _table(
        self, definitions: Mapping[str, ScoreInfo], best: int | None
    ) -> tuple[list[str], list[Sequence[object]]]:
        """A header, and rows that leave out the middle of a long history but not its best epoch."""
        shows = {key: definitions.get(key, ScoreInfo(key, format=".3g" if key == "lr" else ".4f")).show for key in self}

        def row(place: int) -> list[object]:
            return [self.epochs[place], *(show(self._columns[key][place]) for key, show in shows.items())]

        return ["epoch", *self], abridged(
            len(self.epochs), row, self.epochs.index(best) if best in self.epochs else None
        )

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> "History":
        """Read the history of the run in `directory`, also while it trains or after it was killed.

        A damaged line of the log gives a warning. A step that it held is NaN, and an epoch is left out.
        """
        history, damaged_lines = cls._from_log(directory)
        if damaged_lines:
            warn(describe_damage(log_in(directory), damaged_lines))
        return history

    @classmethod
    def _from_log(cls, directory: str | os.PathLike[str]) -> tuple["History", list[int]]:
        """Return the history in a run's event log, and the numbers of the log's damaged lines."""
        history = cls()
        damaged_lines: list[int] = []
        for event in read_events(directory, damaged_lines):
            if event["event"] == "step":
                history.steps._add_logged(event, after_damage=bool(damaged_lines))
            elif event["event"] == "split_end" and "step" in event:
                history._add_validation(event["step"], scores_from_json(event["scores"]))
            elif event["event"] == "epoch_end":
                history._add_epoch(event["epoch"], scores_from_json(event["scores"]))
            elif event["event"] == "end":  # Steps that ruined the weights were undone.
                history.steps._keep_first(event["step"])
            elif event["event"] == "history":
                history = cls._from_fields(event)
        return history, damaged_lines

    def _part(self, epochs: Sequence[int], steps: Sequence[int], keys: list[str]) -> "History":
        """Of a trainer's whole history; `epochs` and `steps` are each a first and a last number."""
        part, rows = History(), slice(epochs[0] - 1, epochs[1])
        part.epochs = self.epochs[rows]
        part._columns = {key: self._columns[key][rows] for key in keys if key in self._columns and part.epochs}
        part.steps._extend(*(self.steps[name][steps[0] - 1 : steps[1]] for name in self.steps))
        part.validations = {step: scores for step, scores in self.validations.items() if steps[0] <= step <= steps[1]}
        return part

    def _add_epoch(self, epoch: int, scores: Mapping[str, Any]) -> None:
        for name in scores:
            self._columns.setdefault(name, [math.nan] * len(self.epochs))
        for name, column in self._columns.items():
            column.append(scores.get(name, math.nan))
        self.epochs.append(epoch)

    def _add_validation(self, step: int, scores: Mapping[str, Any]) -> None:
        self.validations[step] = {VALID_PREFIX + name: value for name, value in scores.items()}

    def _scores_as_json(self) -> dict[str, Any]:
        scores = {name: [*map(score_to_json, column)] for name, column in self._columns.items()}
        between = [[step, {k: score_to_json(v) for k, v in own.items()}] for step, own in self.validations.items()]
        return {"epochs": list(self.epochs), "scores": scores, "validations": between}

    def _to_state(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        return {
            "epochs": self.epochs,
            "scores": self._columns,
            "steps": dict(self.steps),
            "validations": self.validations,
        }

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> "History":
        history = cls()
        history.epochs, history._columns = copy.deepcopy((state["epochs"], state["scores"]))
        history.validations = copy.deepcopy(state.get("validations", {}))
        history.steps._extend(**state["steps"])
        return history

    def _to_fields(self) -> dict[str, Any]:
        """As JSON holds it."""
        steps = {name: base64.b64encode(self.steps[name].astype("<f4").tobytes()).decode() for name in self.steps}
        return {**self._scores_as_json(), "steps": steps}

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any]) -> "History":
        scores = {name: list(map(score_from_json, column)) for name, column in fields["scores"].items()}
        steps = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in fields["steps"].items()}
        between = {step: scores_from_json(own) for step, own in fields.get("validations", ())}
        return cls._from_state({"epochs": fields["epochs"], "scores": scores, "steps": steps, "validations": between})


def score_to_json(value: Any) -> Any:
    """Wrap a text score, so that the text "NaN" and the number stay apart."""
    if isinstance(value, str):
        return {"text": value}
    return float(value) if math.isfinite(value) else str(float(value))


def score_from_json(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) else float(value)


def scores_from_json(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {name: score_from_json(value) for name, value in scores.items()}
