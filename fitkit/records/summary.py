"""A run's summary: the lowest and the highest value of each score."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from fitkit.base.scores import TRAIN, VALID, ScoreInfo, ScoreValue, split_and_name
from fitkit.base.text import Text, counted, printable, table
from fitkit.history import History, ScoreRows, count_steps, shown_rows


class Extremes(NamedTuple):
    """The lowest and the highest value of one score on one split, each with its epoch.

    A text score has its last value as both. The epochs are None if every value was NaN. For a fit that was
    counted in steps, they are the numbers of steps.
    """

    split: str
    score: str
    lowest: ScoreValue
    lowest_epoch: int | None
    highest: ScoreValue
    highest_epoch: int | None


class Summary(Text):
    """A table of each score's lowest and highest value, as text.

    Attributes:
        rows: The same table in numbers.
    """

    rows: list[Extremes]


def summarize(
    model: str,
    history: History,
    best: int | None,
    tests: Mapping[str, tuple[int, Mapping[str, ScoreValue]]],
    definitions: Mapping[str, ScoreInfo],
    steps: int | None = None,
) -> Summary:
    """Return the summary of a fit and of the evaluations that followed it.

    Args:
        model: A description of the model, for the heading.
        history: The fit's history. It is empty if there were only evaluations.
        best: The fit's best epoch, if it has one; or its best step, if the history goes by validations.
        tests: For the name of each evaluated set, the epoch or step after which it was evaluated, and its scores.
        definitions: How to show each score, keyed by its name without `val_`.
        steps: The number of steps, if the history does not hold them.
    """
    shown = shown_rows(history)
    rows = _history_rows(shown)
    for name, (epoch, scores) in tests.items():
        name_is_taken = bool(shown.numbers) and name in (TRAIN, VALID, *shown.named_sets)
        split = f"{name} (evaluated)" if name_is_taken else name
        rows += [_extremes(split, score, [value], [epoch]) for score, value in scores.items()]

    if shown.unit == "epoch":
        text = _heading(model, history.epochs, best)
    else:
        length = counted(steps or count_steps(history), "step")
        text = f"{printable(model)}; {length}" + (f", best {best}" if best else "")
    if rows:
        header = ("split", "score", "lowest", shown.unit, "highest", shown.unit)
        text += "\n" + table(header, [_cells(row, definitions) for row in rows], align="<<>>>>")
    summary = Summary(text)
    summary.rows = rows
    return summary


def _history_rows(shown: ScoreRows) -> list[Extremes]:
    """Return a row for each training score, and then one for each validation score."""
    rows = [
        _extremes(*split_and_name(key, shown.named_sets), values, shown.numbers)
        for key, values in shown.columns.items()
        if key != "lr"
    ]
    return sorted(rows, key=lambda row: row.split != TRAIN)


def _extremes(split: str, score: str, values: Sequence[ScoreValue], epochs: Sequence[int]) -> Extremes:
    if isinstance(values[-1], str):
        return Extremes(split, score, values[-1], epochs[-1], values[-1], epochs[-1])
    numbers = [(value, epoch) for value, epoch in zip(values, epochs, strict=True) if _is_number(value)]
    if not numbers:
        return Extremes(split, score, math.nan, None, math.nan, None)
    lowest, lowest_epoch = min(numbers, key=itemgetter(0))
    highest, highest_epoch = max(numbers, key=itemgetter(0))
    return Extremes(split, score, lowest, lowest_epoch, highest, highest_epoch)


def _is_number(value: ScoreValue) -> bool:
    return not isinstance(value, str) and not math.isnan(value)


def _heading(model: str, epochs: Sequence[int], best_epoch: int | None) -> str:
    heading = printable(model)
    if not epochs:
        return heading
    heading += f"; {counted(len(epochs), 'epoch')}"
    if epochs[0] > 1 and len(epochs) > 1:
        heading += f" ({epochs[0]} to {epochs[-1]})"
    if best_epoch:
        heading += f", best {best_epoch}"
    return heading


def _cells(row: Extremes, definitions: Mapping[str, ScoreInfo]) -> list[object]:
    show = definitions.get(row.score, ScoreInfo(row.score)).show
    return [row.split, row.score, show(row.lowest), row.lowest_epoch or "", show(row.highest), row.highest_epoch or ""]
