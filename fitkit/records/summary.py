"""The lowest and highest value of each score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX, ScoreInfo
from fitkit.base.text import Text, counted, printable, table
from fitkit.history import History


class Extremes(NamedTuple):
    """A text score has its last value as both. The epochs are None if every value was NaN."""

    split: str
    score: str
    lowest: Any
    lowest_epoch: int | None
    highest: Any
    highest_epoch: int | None


class Summary(Text):
    """A table as text. `rows` has the same in numbers."""

    rows: list[Extremes]


def _extremes(split: str, score: str, values: Sequence[Any], epochs: Sequence[int]) -> Extremes:
    if isinstance(values[-1], str):
        return Extremes(split, score, values[-1], epochs[-1], values[-1], epochs[-1])
    pairs = [
        pair for pair in zip(values, epochs, strict=True) if not isinstance(pair[0], str) and not math.isnan(pair[0])
    ]
    lowest, highest = (pick(pairs, key=lambda pair: pair[0], default=(math.nan, None)) for pick in (min, max))
    return Extremes(split, score, *lowest, *highest)


def _training_rows(history: History) -> Iterator[Extremes]:
    for key in sorted(history, key=lambda key: key.startswith(VALID_PREFIX)):
        if key != "lr":
            split = VALID if key.startswith(VALID_PREFIX) else TRAIN
            yield _extremes(split, key.removeprefix(VALID_PREFIX), history[key], history.epochs)


def summarize(
    model: str,
    history: History,
    best_epoch: int | None,
    tests: Mapping[str, tuple[int, Mapping[str, Any]]],
    definitions: Mapping[str, ScoreInfo],
) -> Summary:
    """`tests` maps a set's name to the epoch after which it was scored, and its scores."""
    rows = list(_training_rows(history))
    for name, (epoch, scores) in tests.items():
        split = f"{name} (evaluated)" if history.epochs and name in (TRAIN, VALID) else name
        rows += [_extremes(split, score, [value], [epoch]) for score, value in scores.items()]
    heading = printable(model)
    if epochs := history.epochs:
        span = f" ({epochs[0]} to {epochs[-1]})" if epochs[0] > 1 and len(epochs) > 1 else ""
        heading += f"; {counted(len(epochs), 'epoch')}{span}" + (f", best {best_epoch}" if best_epoch else "")

    def cells(row: Extremes) -> list[Any]:
        show = definitions.get(row.score, ScoreInfo(row.score)).show
        return [*row[:2], show(row.lowest), row.lowest_epoch or "", show(row.highest), row.highest_epoch or ""]

    lines = table(("split", "score", "lowest", "epoch", "highest", "epoch"), [*map(cells, rows)], "<<>>>>")
    summary = Summary(f"{heading}\n{lines}" if rows else heading)
    summary.rows = rows
    return summary
