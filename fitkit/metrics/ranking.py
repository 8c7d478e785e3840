"""Exact areas under curves, from every row's score."""

import math

import numpy as np

from fitkit.base import tasks
from fitkit.metrics.base import ClassMetric
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric


def ranked_columns(rows: WholeSet) -> tuple[np.ndarray, np.ndarray]:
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


def positives_by_threshold(
    scores: np.ndarray, truths: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weight of the true and of the false positives at each distinct score, falling; and those scores."""
    order = np.argsort(-scores)
    scores, truths, weights = scores[order], truths[order].astype(bool), weights[order]
    ends = np.append(scores[1:] != scores[:-1], True)
    return np.cumsum(weights * truths)[ends], np.cumsum(weights * ~truths)[ends], scores[ends]


class _Area(WholeSetMetric, ClassMetric):
    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        raise NotImplementedError

    def score(self, rows: WholeSet) -> float:
        if not len((rows := rows.without_ignored()).outputs):
            return math.nan
        scores, truths = ranked_columns(rows)
        weights = np.ones(len(rows.outputs)) if rows.weights is None else rows.weights.astype(np.float64)
        weights = np.repeat(weights, len(scores) // len(weights))
        counts = weights > 0
        if np.isnan(scores[counts]).any():
            return math.nan
        pairs = zip(scores[counts].T, truths[counts].T, strict=True)
        return float(np.mean([self.area(*positives_by_threshold(*pair, weights[counts])[:2]) for pair in pairs]))


class AUROC(_Area):
    """The area under the ROC curve; for several classes or labels, the mean of each against the rest."""

    name = "auroc"

    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        return float(np.trapezoid(np.append(0, true) / true[-1], np.append(0, false) / false[-1]))


class AveragePrecision(_Area):
    """The mean precision over the steps of recall, averaged as `AUROC` is."""

    name = "average_precision"

    def area(self, true: np.ndarray, false: np.ndarray) -> float:
        return float(np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1])
