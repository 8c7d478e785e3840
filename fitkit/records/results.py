"""What fits and evaluations return, and a trainer's counters.

Users only read these. The plain functions beside the classes are how fitkit builds and amends them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fitkit.base import jsontext
from fitkit.base.arguments import nearest_first
from fitkit.base.scores import TRAIN, ScoreInfo, ScoreValue, format_scores, split_and_name
from fitkit.base.text import counted, printable
from fitkit.history import (
    FinishedHistory,
    History,
    ScoreRows,
    count_steps,
    history_from_json,
    history_to_json,
    mark_best,
    shown_rows,
)
from fitkit.records.summary import Summary, summarize
from fitkit.render.html import card, html_table

_STATE_VERSION = 1


class Scores(Mapping[str, ScoreValue]):
    """A read-only mapping from `"loss"` and each metric's name to its value on one set.

    Args:
        values: Each score's value: a float, or a string for a metric that gives text.
        stop_reason: Why the evaluation was stopped, or None if it ran to its end. A stopped one has no scores.

    >>> scores = Scores({"loss": 0.25, "accuracy": 0.9})
    >>> scores["accuracy"]
    0.9
    >>> scores
    Scores(loss=0.25, accuracy=0.9)
    """

    def __init__(self, values: Mapping[str, ScoreValue], stop_reason: str | None = None) -> None:
        self._values = dict(values)
        self.stop_reason = stop_reason

    def __getitem__(self, name: str) -> ScoreValue:
        if self.stop_reason is not None:
            raise KeyError(f"There are no scores, because the evaluation was stopped: {self.stop_reason}.")
        if name not in self._values:
            raise KeyError(f"There is no score {name!r}. There are {nearest_first(name, self)}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        entries = []
        for name, value in self._values.items():
            text = f"{value:.6g}" if isinstance(value, float) else repr(value)
            entries.append(f"{printable(name)}={text}")
        if self.stop_reason is not None:
            entries.append(f"stop_reason={self.stop_reason!r}")
        return f"Scores({', '.join(entries)})"

    def _repr_html_(self) -> str:
        cells = [ScoreInfo(name).show(value) for name, value in self.items()]
        return card("Scores", _stop_remark(self.stop_reason), html_table(list(self), [cells]))


def _stop_remark(reason: str | None) -> str:
    return "" if reason is None else f"stopped: {reason}"


@dataclass(frozen=True, repr=False)
class FitResult:
    """The outcome of one fit.

    Args:
        history: The epochs and the steps of this fit alone. `Trainer.history` has those of all fits.
        stop_reason: Why the fit was stopped, or None if it ran to its end.
        best_epoch: The epoch of the lowest validation loss, or of the best value of early stopping's monitor. It is
            None when there is nothing to judge by.
        error: The exception that the fit is about to raise. Only the result that `on_fit_end` gets can have one.
        best_step: The step after which the best scores were taken. In a fit that was counted in steps, `best_epoch` is
            the epoch in which it lies.
    """

    history: History
    stop_reason: str | None = None
    best_epoch: int | None = None
    error: BaseException | None = None
    # These serve `summary`, and are as the arguments of `summarize`.
    _model: str = field(default="", repr=False)
    _definitions: Mapping[str, ScoreInfo] = field(default_factory=dict, repr=False)
    _tests: dict[str, tuple[int, Scores]] = field(default_factory=dict, repr=False)
    best_step: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        mark_best(self.history, self.best_epoch, self.best_step)

    def summary(self) -> Summary:
        """Return a table of each score's lowest and highest value. Its `rows` has the same in numbers.

        It includes the sets that the trainer's `evaluate_all` scored after this fit.
        """
        best = self._best_among(shown_rows(self.history))
        return summarize(self._model, self.history, best, self._tests, self._definitions)

    if not TYPE_CHECKING:  # A type checker would take this method as leave to read any attribute.

        def __getattr__(self, name: str) -> object:
            if name == "epoch":
                raise AttributeError("FitResult has no attribute 'epoch'. Write result.history.epochs, from 1.")
            return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"FitResult({'; '.join(self._highlights())})"

    def _repr_html_(self) -> str:
        return card("FitResult", " · ".join(self._highlights()))

    def _best_among(self, rows: ScoreRows) -> int | None:
        return self.best_epoch if rows.unit == "epoch" else self.best_step

    def _highlights(self) -> list[str]:
        """Return texts for the fit's length, the scores of its best or else its last row, and any stop."""
        rows = shown_rows(self.history)
        length = len(rows.numbers) if rows.unit == "epoch" else count_steps(self.history)
        highlights = [counted(length, rows.unit)]
        if rows.numbers:
            best = self._best_among(rows)
            number = best if best in rows.numbers else rows.numbers[-1]
            if best and best != number:  # A logged value may have its best between two rows.
                highlights.append(f"best {rows.unit} {best}")
            which = "best" if best == number else "last"
            highlights.append(f"{which} {rows.unit} {number}: {self._describe(rows, rows.numbers.index(number))}")
        if self.stop_reason is not None:
            highlights.append(printable(_stop_remark(self.stop_reason)))
        return highlights

    def _describe(self, rows: ScoreRows, index: int) -> str:
        """Return as text the validation scores of one row, or without any the training scores."""
        origins = {key: split_and_name(key, rows.named_sets) for key in rows.columns if key != "lr"}
        validated = {key: (split, name) for key, (split, name) in origins.items() if split != TRAIN}
        definitions = {
            key: self._definitions.get(name, ScoreInfo(key)) for key, (_, name) in (validated or origins).items()
        }
        return ", ".join(format_scores({key: rows.columns[key][index] for key in definitions}, definitions))


def new_fit_result(
    history: History,
    model: str,
    definitions: Mapping[str, ScoreInfo],
    *,
    stop_reason: str | None = None,
    best_epoch: int | None = None,
    best_step: int | None = None,
    error: BaseException | None = None,
) -> FitResult:
    """Return a result whose summary has the heading `model`, and shows scores as `definitions` says."""
    return FitResult(
        FinishedHistory(history),
        stop_reason,
        best_epoch,
        error,
        _model=model,
        _definitions=definitions,
        best_step=best_step,
    )


def add_evaluated_sets(result: FitResult, epoch: int, step: int, sets: Mapping[str, Scores]) -> None:
    """Add to the result's summary the scores of named sets that were evaluated after this epoch and step."""
    number = epoch if shown_rows(result.history).unit == "epoch" else step
    for name, scores in sets.items():
        result._tests[name] = (number, scores)


class Evaluation(Mapping[str, Scores]):
    """What `evaluate_all` returns: a read-only mapping from each set's name to its `Scores`, in the order given.

    Args:
        scores: The scores of each set that was evaluated to its end.
        stop_reason: Why the evaluation was stopped before its last set ended, or None if it was not.
        error: The exception that the evaluation is about to raise. Only `on_evaluate_end` can see one.
        summary: What `summary()` returns.
    """

    def __init__(
        self, scores: Mapping[str, Scores], stop_reason: str | None, error: BaseException | None, summary: Summary
    ) -> None:
        self._scores = dict(scores)
        self.stop_reason = stop_reason
        self.error = error
        self._summary = summary

    def __getitem__(self, name: str) -> Scores:
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def __repr__(self) -> str:
        if self.stop_reason:
            return f"Evaluation({self._scores}, stop_reason={self.stop_reason!r})"
        return f"Evaluation({self._scores})"

    def _repr_html_(self) -> str:
        header, rows = table_of_sets(self._scores, {})
        return card("Evaluation", _stop_remark(self.stop_reason), html_table(header, rows, "<"))

    def summary(self) -> Summary:
        """Return a table of these scores, below those of the trainer's last fit if there was one."""
        return self._summary


def only_scores(evaluation: Evaluation) -> Scores:
    """Return the scores of an evaluation of one set. If it was stopped, they are empty and carry the reason."""
    return next(iter(evaluation.values()), Scores({}, evaluation.stop_reason))


def table_of_sets(
    sets: Mapping[str, Scores], definitions: Mapping[str, ScoreInfo]
) -> tuple[list[str], list[Sequence[object]]]:
    """Return the header and the rows of a table with a row for each named set and a column for each score."""
    formats = {key: definitions.get(key, ScoreInfo(key)) for scores in sets.values() for key in scores}
    rows: list[Sequence[object]] = []
    for name, scores in sets.items():
        cells = [info.show(scores.get(key, "")) for key, info in formats.items()]
        rows.append([name, *cells])
    return ["set", *formats], rows


def set_error(result: FitResult | Evaluation, error: BaseException | None) -> None:
    """Record, in place, an error that came while the callbacks were ending. It replaces any stop reason.

    Callbacks that ended earlier may have kept the result, so it must stay the same object, though it is frozen.
    """
    object.__setattr__(result, "error", error)
    object.__setattr__(result, "stop_reason", None)


@dataclass
class TrainerState:
    """How far a trainer has come, over all of its fits.

    Args:
        epoch: The number of finished epochs.
        step: The number of finished training steps.
        best_valid_loss: The lowest validation loss that a fit has gone by. It is infinite until there is one.
        history: The history of all the fits.

    >>> state = TrainerState(epoch=2, step=100)
    >>> TrainerState.from_json(state.to_json()) == state
    True
    """

    epoch: int = 0
    step: int = 0
    best_valid_loss: float = math.inf
    history: History = field(default_factory=History)

    def to_json(self) -> str:
        """Return the state as a JSON document with a format version."""
        fields = {**vars(self), "history": history_to_json(self.history)}
        return jsontext.dump("state", _STATE_VERSION, fields)

    @classmethod
    def from_json(cls, text: str) -> "TrainerState":
        """Return the state that a JSON document holds.

        Args:
            text: What `to_json` returned, in this release or an earlier one.
        """
        fields = jsontext.load("state", _STATE_VERSION, text)
        return cls(
            epoch=fields["epoch"],
            step=fields["step"],
            best_valid_loss=float(fields["best_valid_loss"]),
            history=history_from_json(fields["history"]),
        )
