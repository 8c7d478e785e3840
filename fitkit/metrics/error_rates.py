"""Metrics of the edit distance between predicted and actual sequences."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fitkit.errors import ShapeError
from fitkit.losses.classification import Label
from fitkit.metrics.base import Batch, ClassMetric, Sums, class_traits
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric

ToText = Callable[[list[Label]], str]


def edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Return the Levenshtein distance: the fewest insertions, deletions and substitutions between two sequences."""
    codes: dict[Hashable, int] = {}
    second_codes = np.array([codes.setdefault(symbol, len(codes)) for symbol in second], int)
    prefix_lengths = np.arange(len(second) + 1)
    # distances[n] is the distance from the symbols of `first` that were read so far to second[:n].
    distances = prefix_lengths
    for symbol in first:
        by_substitution = distances[:-1] + (second_codes != codes.get(symbol, -1))
        by_deletion = distances + 1
        best = np.append(by_deletion[0], np.minimum(by_deletion[1:], by_substitution))
        # A running minimum allows for runs of insertions of any length, with no inner loop.
        distances = np.minimum.accumulate(best - prefix_lengths) + prefix_lengths
    return int(distances[-1])


class _ErrorRate(WholeSetMetric, ClassMetric):
    """The edit distances of all rows, divided by the length of all actual sequences."""

    higher_is_better = False
    _fitkit_traits = class_traits("multiclass")

    def __init__(self, to_text: ToText | None = None, *, pad: Label | None = None, name: str | None = None) -> None:
        self.to_text = to_text
        self.pad = pad
        super().__init__(name=name)

    def _split(self, text: str) -> Sequence[str]:
        """Return the units of `text` whose edits are counted."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> Sums:
        if batch.outputs.ndim != 3:
            raise ShapeError(
                f"The model returns {batch.outputs.shape}, but the metric {self.name!r} needs (rows, length, classes)."
            )
        return {}

    def score(self, rows: WholeSet) -> float:
        targets = rows.targets.argmax(-1) if rows.is_one_hot else rows.targets
        actual = self._sequences(targets, rows)
        predicted = self._sequences(rows.decoded, rows)
        edits = [edit_distance(guess, truth) for guess, truth in zip(predicted, actual, strict=True)]
        weights = rows.float_weights()
        total_length = weights @ [len(sequence) for sequence in actual]
        if not total_length:
            return math.nan
        return float(weights @ edits / total_length)

    def _sequences(self, labels: np.ndarray, rows: WholeSet) -> list[Sequence[Hashable]]:
        """Return the units of each row of `labels`, without padding and ignored positions."""
        to_text = self.to_text or self._default_to_text(rows.classes)
        sequences: list[Sequence[Hashable]] = []
        for row_labels, row_targets in zip(labels, rows.encoded, strict=True):
            counted = row_labels.ravel()
            if rows.ignore_index is not None:
                counted = counted[row_targets.ravel() != rows.ignore_index]
            kept = [label for label in counted.tolist() if label != self.pad]
            sequences.append(self._split(to_text(kept)) if to_text else kept)
        return sequences

    def _default_to_text(self, classes: tuple[str, ...] | None) -> ToText | None:
        """Return the function that joins text labels, or None if the labels are numbers."""
        if classes is None:
            return None
        are_characters = all(len(label) <= 1 or label == self.pad for label in classes)
        separator = "" if are_characters else " "
        return separator.join


class CharErrorRate(_ErrorRate):
    """The character error rate: the edits that correct all rows, divided by the number of actual characters.

    The model returns logits of shape (rows, length, classes). Training sets are not scored.

    Args:
        to_text: A function from a row's list of labels to its text. Without it, text labels are joined, and each
            class number counts as one character.
        pad: A label that is dropped from the predicted and the actual rows before they are compared.
        name: The score's name. The default is "cer".
    """

    name = "cer"

    def _split(self, text: str) -> Sequence[str]:
        return text


class WordErrorRate(_ErrorRate):
    """The word error rate: the edits of whole words that correct all rows, divided by the number of actual words.

    The model returns logits of shape (rows, length, classes). White space separates the words. Training sets are
    not scored.

    Args:
        to_text: A function from a row's list of labels to its text. Without it, text labels are joined, and each
            class number counts as one word.
        pad: A label that is dropped from the predicted and the actual rows before they are compared.
        name: The score's name. The default is "wer".
    """

    name = "wer"

    def _split(self, text: str) -> Sequence[str]:
        return text.split()
