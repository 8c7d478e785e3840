"""Edit distances between predicted and actual sequences."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fitkit.errors import ShapeError
from fitkit.metrics.base import Batch, ClassMetric, class_traits
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric


def edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    numbers: dict[Hashable, int] = {}
    symbols = np.array([numbers.setdefault(symbol, len(numbers)) for symbol in second], int)
    distances = places = np.arange(len(second) + 1)
    for symbol in first:
        replaced = distances[:-1] + (symbols != numbers.get(symbol, -1))
        best = np.append(distances[0] + 1, np.minimum(distances[1:] + 1, replaced))
        distances = np.minimum.accumulate(best - places) + places  # Any run of insertions at once.
    return int(distances[-1])


class _ErrorRate(WholeSetMetric, ClassMetric):
    higher_is_better = False
    _fitkit_traits = class_traits("multiclass")

    def __init__(self, to_text: Callable[[list[Any]], str] | None = None, *, pad: Any = None, name: str | None = None):
        self.to_text, self.pad = to_text, pad
        super().__init__(name=name)

    def _units(self, text: str) -> Sequence[str]:
        raise NotImplementedError

    def measure(self, batch: Batch) -> dict[str, Any]:
        if batch.outputs.ndim != 3:
            raise ShapeError(
                f"The model returns {batch.outputs.shape}, but the metric {self.name!r} needs (rows, length, classes)."
            )
        return {}

    def score(self, rows: WholeSet) -> float:
        are_characters = rows.classes is not None and all(len(c) <= 1 or c == self.pad for c in rows.classes)
        to_text = self.to_text or (None if rows.classes is None else ("" if are_characters else " ").join)

        def units(labels: np.ndarray, truth: np.ndarray) -> Sequence[Hashable]:
            real = slice(None) if rows.ignore_index is None else truth.ravel() != rows.ignore_index
            kept = [label for label in labels.ravel()[real].tolist() if label != self.pad]
            return self._units(to_text(kept)) if to_text else kept

        actual = [*map(units, rows.targets.argmax(-1) if rows.is_one_hot else rows.targets, rows.encoded)]
        edits = [*map(edit_distance, map(units, rows.decoded, rows.encoded), actual)]
        weights = np.ones(len(actual)) if rows.weights is None else rows.weights.astype(np.float64)
        length = weights @ [*map(len, actual)]
        return float(weights @ edits / length) if length else float("nan")


class CharErrorRate(_ErrorRate):
    """All edits over all actual characters.

    A row's labels, less any `pad`, become text through `to_text`. Without it, text labels are joined, and each
    class number counts as one character.
    """

    name = "cer"

    def _units(self, text: str) -> Sequence[str]:
        return text


class WordErrorRate(_ErrorRate):
    """As `CharErrorRate`, for words between white space. Without text, each class number counts as one word."""

    name = "wer"

    def _units(self, text: str) -> Sequence[str]:
        return text.split()
