"""What fits and evaluations return, and a trainer's counters.

Users only read these. The plain functions beside the classes are how fitkit builds and amends them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fitkit.base import jsontext
from fitkit.base.arguments import nearest_first
from fitkit.base.scores import VALID_PREFIX, ScoreInfo, ScoreValue, format_scores
from fitkit.base.text import counted, printable
from fitkit.history import History, history_from_json, history_to_json, mark_best_epoch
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
    """

    history: History
    stop_reason: str | None = None
    best_epoch: int | None = None
    error: BaseException | None = None
    # These serve `summary`, and are as the arguments of `summarize`.
    _model: str = field(default="", repr=False)
    _definitions: Mapping[str, ScoreInfo] = field(default_factory=dict, repr=False)
    _tests: dict[str, tuple[int, Scores]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        mark_best_epoch(self.history, self.best_epoch)

    def summary(self) -> Summary:
        """Return a table of each score's lowest and highest value. Its `rows` has the same in numbers.

        It includes the sets that the trainer's `evaluate_all` scored after this fit.
        """
        return summarize(self._model, self.history, self.best_epoch, self._tests, self._definitions)

    def __repr__(self) -> str:
        return f"FitResult({'; '.join(self._highlights())})"

    def _repr_html_(self) -> str:
        return card("FitResult", " · ".join(self._highlights()))

    def _highlights(self) -> list[str]:
        """Return texts for the number of epochs, the scores of the best or else the last one, and any stop."""
        epochs = self.history.epochs
        highlights = [counted(len(epochs), "epoch")]
        if epochs:
            epoch = self.best_epoch if self.best_epoch in epochs else epochs[-1]
            which = "best" if self.best_epoch else "last"
            highlights.append(f"{which} epoch {epoch}: {self._describe_scores(epochs.index(epoch))}")
        if self.stop_reason is not None:
            highlights.append(printable(_stop_remark(self.stop_reason)))
        return highlights

    def _describe_scores(self, index: int) -> str:
        """Return as text the validation scores at this index of the history, or without any the training scores."""
        keys = [key for key in self.history if key.startswith(VALID_PREFIX)]
        if not keys:
            keys = [key for key in self.history if key != "lr"]
        scores = {key: self.history[key][index] for key in keys}
        definitions = {key: self._definitions.get(key.removeprefix(VALID_PREFIX), ScoreInfo(key)) for key in keys}
        return ", ".join(format_scores(scores, definitions))


def new_fit_result(
    history: History,
    model: str,
    definitions: Mapping[str, ScoreInfo],
    *,
    stop_reason: str | None = None,
    best_epoch: int | None = None,
    error: BaseException | None = None,
) -> FitResult:
    """Return a result whose summary has the heading `model`, and shows scores as `definitions` says."""
    return FitResult(history, stop_reason, best_epoch, error, _model=model, _definitions=definitions)


def add_evaluated_sets(result: FitResult, epoch: int, sets: Mapping[str, Scores]) -> None:
    """Add to the result's summary the scores of named sets that were evaluated after `epoch`."""
    for name, scores in sets.items():
        result._tests[name] = (epoch, scores)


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
        best_valid_loss: The lowest validation loss of any epoch. It is infinite until there is one.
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
