"""Exact areas under curves, from every row's score."""

import math

import numpy as np

from fitkit import tasks
from fitkit.metrics.base import ClassMetric
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric


def _columns(rows: WholeSet) -> tuple[np.ndarray, np.ndarray]:
    """Scores and truths, with a column for each class that is ranked against the rest."""
    outputs, targets = rows.outputs.astype(np.float64), rows.encoded
    if rows.task != "multiclass":
        width = outputs.shape[1] if rows.task == "multilabel" else 1
        return outputs.reshape(-1, width), targets.reshape(-1, width) > 0.5
    classes = outputs.shape[-1]
    actual = (targets.argmax(-1) if rows.is_one_hot else targets).reshape(-1, 1)
    outputs = outputs.reshape(-1, classes)
    if classes == 2:  # Logits keep apart what probabilities would round to 1.
        return outputs[:, 1:] - outputs[:, :1], actual == 1
    return tasks.probabilities(rows.task, outputs), actual == np.arange(classes)


class _Area(WholeSetMetric, ClassMetric):
    def _area(self, true: np.ndarray, false: np.ndarray) -> float:
        """From the weight of the true and of the false positives at each threshold, falling."""
        raise NotImplementedError

    def score(self, rows: WholeSet) -> float:
        scores, truths = _columns(rows)
        weights = np.ones(len(rows.outputs)) if rows.weights is None else rows.weights.astype(np.float64)
        weights = np.repeat(weights, len(scores) // len(weights))
        counts = weights > 0
        if np.isnan(scores[counts]).any():
            return math.nan
        areas = []
        for column, truth in zip(scores[counts].T, truths[counts].T, strict=True):
            order = np.argsort(-column)
            column, truth, weight = column[order], truth[order], weights[counts][order]
            ends = np.append(column[1:] != column[:-1], True)
            areas.append(self._area(np.cumsum(weight * truth)[ends], np.cumsum(weight * ~truth)[ends]))
        return float(np.mean(areas))


class AUROC(_Area):
    """The area under the ROC curve; for several classes or labels, the mean of each against the rest."""

    name = "auroc"

    def _area(self, true: np.ndarray, false: np.ndarray) -> float:
        return float(np.trapezoid(np.append(0, true) / true[-1], np.append(0, false) / false[-1]))


class AveragePrecision(_Area):
    """The mean precision over the steps of recall, averaged as `AUROC` is."""

    name = "average_precision"

    def _area(self, true: np.ndarray, false: np.ndarray) -> float:
        return float(np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1])
