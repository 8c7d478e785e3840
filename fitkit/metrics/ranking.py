"""Metrics that are the area under a curve. They are exact, because they sort the scores of all rows."""

import math

import numpy as np

from fitkit.base import tasks
from fitkit.metrics.base import ClassMetric
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric


def ranked_columns(rows: WholeSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores, and which cases are positive, with a column for each class that is ranked against the rest.

    Two classes give one column, which is that of the second class.
    """
    outputs = rows.outputs.astype(np.float64)
    targets = rows.encoded
    if rows.task != "multiclass":
        num_labels = outputs.shape[1] if rows.task == "multilabel" else 1
        return outputs.reshape(-1, num_labels), targets.reshape(-1, num_labels) > 0.5
    num_classes = outputs.shape[-1]
    logits = outputs.reshape(-1, num_classes)
    actual = targets.argmax(-1) if rows.is_one_hot else targets
    actual = actual.reshape(-1, 1)
    if num_classes == 2:
        # The logits' difference keeps apart the confident rows whose probabilities would all round to 1.
        return logits[:, 1:] - logits[:, :1], actual == 1
    return tasks.probabilities(rows.task, logits), actual == np.arange(num_classes)


def positives_by_threshold(
    scores: np.ndarray, truths: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weight of the true positives and of the false positives at each threshold, and the thresholds.

    The thresholds are the distinct scores, from the highest down. `truths` says which cases are positive.
    """
    order = np.argsort(-scores)
    scores = scores[order]
    is_positive = truths[order].astype(bool)
    weights = weights[order]
    is_last_of_tie = np.append(scores[1:] != scores[:-1], True)
    true_positives = np.cumsum(weights * is_positive)[is_last_of_tie]
    false_positives = np.cumsum(weights * ~is_positive)[is_last_of_tie]
    return true_positives, false_positives, scores[is_last_of_tie]


class _AreaMetric(WholeSetMetric, ClassMetric):
    """The mean, over the classes or labels, of the area under a curve."""

    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        """Return one class's area, given its true and its false positives from `positives_by_threshold`."""
        raise NotImplementedError

    def score(self, rows: WholeSet) -> float:
        if rows.task == "multilabel" and rows.ignore_index is not None:  # Each label has cases of its own.
            pairs = zip(rows.outputs.T, rows.encoded.T, strict=True)
            labels = [WholeSet(o, t, t, rows.weights, "binary", None, ignore_index=rows.ignore_index) for o, t in pairs]
            return float(np.mean([self.score(label) for label in labels]))
        rows = rows.without_ignored()
        num_rows = len(rows.outputs)
        if num_rows == 0:
            return math.nan
        scores, truths = ranked_columns(rows)
        positions_per_row = len(scores) // num_rows
        weights = np.repeat(rows.float_weights(), positions_per_row)
        counted = weights > 0
        if np.isnan(scores[counted]).any():
            return math.nan
        areas = []
        for class_scores, class_truths in zip(scores[counted].T, truths[counted].T, strict=True):
            true_positives, false_positives, _ = positives_by_threshold(class_scores, class_truths, weights[counted])
            areas.append(self.area(true_positives, false_positives))
        return float(np.mean(areas))


class AUROC(_AreaMetric):
    """The area under the ROC curve: the probability that a positive case scores higher than a negative one.

    For several classes or labels, it is the mean of each against the rest. Training sets are not scored.

    Args:
        name: The score's name. The default is "auroc".
    """

    name = "auroc"

    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        true_positive_rate = np.append(0, true) / true[-1]
        false_positive_rate = np.append(0, false) / false[-1]
        return float(np.trapezoid(true_positive_rate, false_positive_rate))


class AveragePrecision(_AreaMetric):
    """The area under the precision-recall curve: each threshold's precision, weighted by its gain in recall.

    For several classes or labels, it is the mean of each against the rest. Training sets are not scored.

    Args:
        name: The score's name. The default is "average_precision".
    """

    name = "average_precision"

    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        newly_found = np.diff(true, prepend=0)
        return float(np.sum(newly_found * true / (true + false)) / true[-1])
