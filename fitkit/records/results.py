"""What fits and evaluations return, and a trainer's counters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fitkit.base import jsontext
from fitkit.base.arguments import nearest_first
from fitkit.base.scores import VALID_PREFIX, ScoreInfo, shown
from fitkit.base.text import counted, printable
from fitkit.history import History, history_from_json, history_to_json, mark_best_epoch
from fitkit.records.summary import Summary, summarize
from fitkit.render.html import card, html_table


class Scores(Mapping[str, Any]):
    """A read-only mapping from `"loss"` and the metrics' names to their values.

    An evaluation that was stopped has none, and a `stop_reason`.
    """

    def __init__(self, values: Mapping[str, Any], stop_reason: str | None = None) -> None:
        self._values, self.stop_reason = dict(values), stop_reason

    def __getitem__(self, name: str) -> Any:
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
        shown = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in self.items())
        return f"Scores({', '.join(shown)})"

    def _repr_html_(self) -> str:
        values = [ScoreInfo(name).show(value) for name, value in self.items()]
        return card("Scores", _stopped(self.stop_reason), html_table(list(self), [values]))


def _stopped(reason: str | None) -> str:
    return "" if reason is None else f"stopped: {reason}"


def table_of_sets(
    sets: Mapping[str, Scores], definitions: Mapping[str, ScoreInfo]
) -> tuple[list[str], list[Sequence[object]]]:
    shows = {key: definitions.get(key, ScoreInfo(key)).show for scores in sets.values() for key in scores}
    return ["set", *shows], [
        [name, *(show(scores.get(key, "")) for key, show in shows.items())] for name, scores in sets.items()
    ]


@dataclass(frozen=True, repr=False)
class FitResult:
    """The outcome of one fit.

    `stop_reason` is None when the fit ran to its end. `best_epoch` is that of the lowest validation loss,
    or of early stopping's monitor; it is None when there is nothing to judge by. `error` is set only in
    the result that `on_fit_end` gets from a fit that is about to raise.
    """

    history: History
    stop_reason: str | None = None
    best_epoch: int | None = None
    error: BaseException | None = None
    _model: str = field(default="", repr=False)
    _definitions: Mapping[str, ScoreInfo] = field(default_factory=dict, repr=False)
    _tests: dict[str, tuple[int, Scores]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        mark_best_epoch(self.history, self.best_epoch)

    def _glance(self) -> list[str]:
        """The number of epochs, the scores of the best or else the last, and why the fit stopped."""
        epochs, parts = self.history.epochs, []
        if epochs:
            epoch = self.best_epoch if self.best_epoch in epochs else epochs[-1]
            keys = [key for key in self.history if key.startswith(VALID_PREFIX)] or list(self.history)
            infos = {key: self._definitions.get(key.removeprefix(VALID_PREFIX), ScoreInfo(key)) for key in keys}
            scores = shown({key: self.history[key][epochs.index(epoch)] for key in keys if key != "lr"}, infos)
            parts.append(f"{'best' if self.best_epoch else 'last'} epoch {epoch}: {', '.join(scores)}")
        stop = [] if self.stop_reason is None else [printable(_stopped(self.stop_reason))]
        return [counted(len(epochs), "epoch"), *parts, *stop]

    def __repr__(self) -> str:
        return f"FitResult({'; '.join(self._glance())})"

    def _repr_html_(self) -> str:
        return card("FitResult", " · ".join(self._glance()))

    def summary(self) -> Summary:
        """Each score's lowest and highest value, with the sets that `evaluate_all` scored after this fit."""
        return summarize(self._model, self.history, self.best_epoch, self._tests, self._definitions)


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
    """The scores of each named set, in order. `stop_reason` and `error` are as in `FitResult`."""

    def __init__(
        self, scores: Mapping[str, Scores], stop_reason: str | None, error: BaseException | None, summary: Summary
    ) -> None:
        self._scores, self.stop_reason, self.error, self._summary = dict(scores), stop_reason, error, summary

    def __getitem__(self, name: str) -> Scores:
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def __repr__(self) -> str:
        return f"Evaluation({self._scores}" + (f", stop_reason={self.stop_reason!r})" if self.stop_reason else ")")

    def _repr_html_(self) -> str:
        return card("Evaluation", _stopped(self.stop_reason), html_table(*table_of_sets(self._scores, {}), "<"))

    def summary(self) -> Summary:
        """These scores, after those of the trainer's last fit, if there was one."""
        return self._summary


def only_scores(evaluation: Evaluation) -> Scores:
    """Return the scores of an evaluation of one set. If it was stopped, they are empty and carry the reason."""
    return next(iter(evaluation.values()), Scores({}, evaluation.stop_reason))


def set_error(result: FitResult | Evaluation, error: BaseException | None) -> None:
    """Record, in place, an error that came while the callbacks were ending. It replaces any stop reason.

    Callbacks that ended earlier may have kept the result, so it must stay the same object, though it is frozen.
    """
    object.__setattr__(result, "error", error)
    object.__setattr__(result, "stop_reason", None)


@dataclass
class TrainerState:
    """Finished epochs and steps, the lowest validation loss and the history, over all of a trainer's fits."""

    epoch: int = 0
    step: int = 0
    best_valid_loss: float = math.inf
    history: History = field(default_factory=History)

    def to_json(self) -> str:
        """A document with a format version."""
        return jsontext.dump("state", 1, {**vars(self), "history": history_to_json(self.history)})

    @classmethod
    def from_json(cls, text: str) -> "TrainerState":
        """Read what `to_json` wrote, in this release or an earlier one."""
        fields = jsontext.load("state", 1, text)
        history = history_from_json(fields["history"])
        return cls(fields["epoch"], fields["step"], float(fields["best_valid_loss"]), history)
