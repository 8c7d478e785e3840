"""Classification metrics that follow from each class's counts of hits, predictions and actual cases."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import known_name, positive_number
from fitkit.errors import DataError
from fitkit.metrics.base import Batch, ClassMetric, Sums, Totals, class_traits, column_sums
from fitkit.metrics.classification import predicted_and_actual

AVERAGES = ("binary", "micro", "macro", "weighted")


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


def _class_counts(totals: Totals) -> ClassCounts:
    return ClassCounts(totals["hits"], totals["predicted"], totals["actual"])


class CountMetric(ClassMetric):
    """A metric whose sums are the `ClassCounts` of each class or label."""

    def measure(self, batch: Batch) -> Sums:
        predicted, actual = predicted_and_actual(batch)
        if batch.task != "multilabel":
            classes = jnp.arange(_num_classes(batch))
            predicted = predicted[..., None] == classes
            actual = actual[..., None] == classes
        return {
            "hits": column_sums(predicted & actual, batch),
            "predicted": column_sums(predicted, batch),
            "actual": column_sums(actual, batch),
            "multilabel": batch.task == "multilabel",
        }


def _num_classes(batch: Batch) -> int:
    """Return the number of classes or labels that are counted."""
    return 2 if batch.task == "binary" else batch.outputs.shape[-1]


class _AveragedMetric(CountMetric):
    """A ratio of each class's counts, averaged over the classes.

    As in scikit-learn, a class whose ratio is 0/0 counts as 0 in a mean, and the macro mean leaves out the classes
    that neither occur nor are predicted.
    """

    def __init__(self, *, average: str | None = None, name: str | None = None) -> None:
        self.average = average
        if average:
            known_name("average", average, AVERAGES)
            name = name or f"{self.name}_{average}"
        super().__init__(name=name)

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        """Return the score of each element of `counts`."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> Sums:
        sums = super().measure(batch)
        num_classes = _num_classes(batch)
        if self.average == "binary" and (batch.task == "multilabel" or num_classes != 2):
            raise DataError(
                f'The metric {self.name!r} has average="binary", but there are {num_classes} classes or '
                'labels. Use "macro", "micro" or "weighted".'
            )
        return sums

    def compute(self, totals: Totals) -> float:
        counts = _class_counts(totals)
        is_multilabel = bool(totals["multilabel"])
        has_two_classes = len(counts.hits) == 2 and not is_multilabel
        average = self.average or ("binary" if has_two_classes else "macro")
        if average == "binary":
            positives = ClassCounts(counts.hits[1], counts.predicted[1], counts.actual[1])
            return float(self._ratio(positives))
        if average == "micro":
            pooled = ClassCounts(counts.hits.sum(), counts.predicted.sum(), counts.actual.sum())
            return float(self._ratio(pooled))
        ratios = self._ratio(counts)
        if np.isnan(ratios).all():
            return math.nan
        is_included = (counts.predicted + counts.actual > 0) | is_multilabel
        class_weights = counts.actual if average == "weighted" else is_included
        return float(np.nansum(ratios * class_weights) / class_weights.sum())


class Precision(_AveragedMetric):
    """The share of a class's predictions that are right.

    Args:
        average: How the classes are combined. "binary" scores the positive class alone, "micro" pools the counts of
            all classes, "macro" is the mean of their scores, and "weighted" weights that mean by their numbers of
            cases. The default is "binary" for two classes, and "macro" for more classes or several labels.
        name: The score's name. The default is "precision", followed by any `average`.

    >>> Precision(average="macro")
    Precision(name='precision_macro')
    """

    name = "precision"

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        return counts.precision()


class Recall(_AveragedMetric):
    """The share of a class's actual cases that are found.

    Args:
        average: How the classes are combined. "binary" scores the positive class alone, "micro" pools the counts of
            all classes, "macro" is the mean of their scores, and "weighted" weights that mean by their numbers of
            cases. The default is "binary" for two classes, and "macro" for more classes or several labels.
        name: The score's name. The default is "recall", followed by any `average`.
    """

    name = "recall"

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        return counts.recall()


class FBeta(_AveragedMetric):
    """The F-score: a harmonic mean of precision and recall. The default is F1.

    Args:
        beta: How many times as much recall counts as precision.
        average: How the classes are combined. "binary" scores the positive class alone, "micro" pools the counts of
            all classes, "macro" is the mean of their scores, and "weighted" weights that mean by their numbers of
            cases. The default is "binary" for two classes, and "macro" for more classes or several labels.
        name: The score's name. The default is "f" followed by `beta` and any `average`.

    >>> FBeta(2, average="weighted")
    FBeta(name='f2_weighted')
    """

    def __init__(self, beta: float = 1.0, *, average: str | None = None, name: str | None = None) -> None:
        self.beta = positive_number("beta", beta)
        self.name = f"f{self.beta:g}"
        super().__init__(average=average, name=name)

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        return counts.f_score(self.beta)


class Dice(_AveragedMetric):
    """The Dice coefficient: twice the overlap of the predicted and the actual area, divided by the sum of the two.

    The areas are those of all pixels in the set, so it equals their F1 score.

    Args:
        average: How the classes are combined. "binary" scores the positive class alone, "micro" pools the counts of
            all classes, "macro" is the mean of their scores, and "weighted" weights that mean by their numbers of
            cases. The default is "binary" for two classes, and "macro" for more classes or several labels.
        name: The score's name. The default is "dice", followed by any `average`.
    """

    name = "dice"

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        return counts.f_score()


class IoU(_AveragedMetric):
    """The intersection over union, or Jaccard score, of the predicted and the actual area of all pixels in the set.

    Args:
        average: How the classes are combined. "binary" scores the positive class alone, "micro" pools the counts of
            all classes, "macro" is the mean of their scores, and "weighted" weights that mean by their numbers of
            cases. The default is "binary" for two classes, and "macro" for more classes or several labels.
        name: The score's name. The default is "iou", followed by any `average`.
    """

    name = "iou"

    def _ratio(self, counts: ClassCounts) -> np.ndarray:
        union = counts.actual + counts.predicted - counts.hits
        return counts.hits / union


class BalancedAccuracy(CountMetric):
    """The mean recall of the classes that occur, so that a rare class counts as much as a common one.

    Args:
        name: The score's name. The default is "balanced_accuracy".
    """

    name = "balanced_accuracy"
    _fitkit_traits = class_traits("binary", "multiclass")

    def compute(self, totals: Totals) -> float:
        counts = _class_counts(totals)
        occurs = counts.actual > 0
        return float(counts.recall()[occurs].sum() / occurs.sum())


class Matthews(CountMetric):
    """The Matthews correlation of the predicted and the actual classes. It is NaN if either is constant.

    Args:
        name: The score's name. The default is "matthews".
    """

    name = "matthews"
    _fitkit_traits = class_traits("binary", "multiclass")

    def compute(self, totals: Totals) -> float:
        counts = _class_counts(totals)
        predicted_shares = counts.predicted / counts.predicted.sum()
        actual_shares = counts.actual / counts.actual.sum()
        covariance = counts.hits.sum() / counts.actual.sum() - predicted_shares @ actual_shares
        variance_product = (1 - predicted_shares @ predicted_shares) * (1 - actual_shares @ actual_shares)
        if variance_product > 0:
            return float(covariance / np.sqrt(variance_product))
        return math.nan
