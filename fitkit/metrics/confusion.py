"""Metrics of each class's hits, predictions and cases."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import known_name, positive_number
from fitkit.errors import DataError
from fitkit.metrics.base import Batch, ClassMetric, Totals, class_traits, column_sums
from fitkit.metrics.classification import predicted_and_actual


class ClassCounts(NamedTuple):
    """The counts from which precision, recall and F-scores follow, element by element. A ratio of 0/0 is NaN.

    Attributes:
        hits: The true positives.
        predicted: The true and the false positives.
        actual: The true positives and the false negatives.
    """

    hits: np.ndarray
    predicted: np.ndarray
    actual: np.ndarray

    def precision(self) -> np.ndarray:
        """Return the share of the predicted positives that are right."""
        return self.hits / self.predicted

    def recall(self) -> np.ndarray:
        """Return the share of the actual positives that were found."""
        return self.hits / self.actual

    def f_score(self, beta: float = 1.0) -> np.ndarray:
        """Return the harmonic mean of precision and recall, in which recall counts `beta` times as much."""
        return (1 + beta**2) * self.hits / (beta**2 * self.actual + self.predicted)


class _Counts(ClassMetric):
    def measure(self, batch: Batch) -> dict[str, Any]:
        predicted, actual = predicted_and_actual(batch)
        if batch.task != "multilabel":
            classes = jnp.arange(batch.outputs.shape[-1] if batch.task == "multiclass" else 2)
            predicted, actual = predicted[..., None] == classes, actual[..., None] == classes
        marks = {"hits": predicted & actual, "predicted": predicted, "actual": actual}
        counts = {key: column_sums(values, batch) for key, values in marks.items()}
        return {**counts, "multilabel": batch.task == "multilabel"}


class _Averaged(_Counts):
    """A ratio for each class. In a mean over classes, one whose ratio is 0/0 counts as 0, as in scikit-learn."""

    def __init__(self, *, average: str | None = None, name: str | None = None) -> None:
        self.average = average and known_name("average", average, ("binary", "micro", "macro", "weighted"))
        super().__init__(name=name or (f"{self.name}_{average}" if average else None))

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        raise NotImplementedError

    def measure(self, batch: Batch) -> dict[str, Any]:
        counts = super().measure(batch)
        if self.average == "binary" and (counts["multilabel"] or len(counts["hits"]) != 2):
            raise DataError(
                f'The metric {self.name!r} has average="binary", but there are {len(counts["hits"])} classes or '
                'labels. Use "macro", "micro" or "weighted".'
            )
        return counts

    def compute(self, totals: Totals) -> float:
        hits, predicted, actual = counts = np.array([totals["hits"], totals["predicted"], totals["actual"]])
        average = self.average or ("binary" if len(hits) == 2 and not totals["multilabel"] else "macro")
        if average in ("binary", "micro"):
            return float(self._ratio(*(counts[:, 1] if average == "binary" else counts.sum(1))))
        ratios = self._ratio(hits, predicted, actual)
        shares = actual if average == "weighted" else (predicted + actual > 0) | bool(totals["multilabel"])
        return math.nan if np.isnan(ratios).all() else float(np.nansum(ratios * shares) / shares.sum())


class Precision(_Averaged):
    """`average` is "binary", "micro", "macro" or "weighted"; by default binary for two classes, else macro."""

    name = "precision"

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return ClassCounts(hits, predicted, actual).precision()


class Recall(_Averaged):
    """Averaged as `Precision` is."""

    name = "recall"

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return ClassCounts(hits, predicted, actual).recall()


class FBeta(_Averaged):
    """F1 by default; a larger `beta` favours recall. Averaged as `Precision` is."""

    def __init__(self, beta: float = 1.0, *, average: str | None = None, name: str | None = None) -> None:
        self.beta = positive_number("beta", beta)
        self.name = f"f{self.beta:g}"
        super().__init__(average=average, name=name)

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return ClassCounts(hits, predicted, actual).f_score(self.beta)


class Dice(_Averaged):
    """Twice the overlap over the two areas, of all pixels of the set. Averaged as `Precision` is."""

    name = "dice"

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return 2 * hits / (actual + predicted)


class IoU(_Averaged):
    """Overlap over union, of all pixels of the set: the Jaccard score. Averaged as `Precision` is."""

    name = "iou"

    def _ratio(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return hits / (actual + predicted - hits)


class BalancedAccuracy(_Counts):
    """The mean recall of the classes that occur."""

    name = "balanced_accuracy"
    _fitkit_traits = class_traits("binary", "multiclass")

    def compute(self, totals: Totals) -> float:
        occurs = totals["actual"] > 0
        return float((totals["hits"] / totals["actual"])[occurs].sum() / occurs.sum())


class Matthews(_Counts):
    """The correlation of predicted and actual classes; undefined if either is constant."""

    name = "matthews"
    _fitkit_traits = class_traits("binary", "multiclass")

    def compute(self, totals: Totals) -> float:
        predicted, actual = (totals[key] / totals[key].sum() for key in ("predicted", "actual"))
        spread = (1 - predicted @ predicted) * (1 - actual @ actual)
        covariance = totals["hits"].sum() / totals["actual"].sum() - predicted @ actual
        return float(covariance / np.sqrt(spread)) if spread > 0 else math.nan
