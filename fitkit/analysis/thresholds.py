"""Choosing and applying the decision threshold of a classifier with two classes. The second class is the positive."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.analysis.prediction_data import PredictionData
from fitkit.base import tasks
from fitkit.base.arguments import known_name, number_within
from fitkit.errors import DataError
from fitkit.metrics.confusion import ClassCounts
from fitkit.metrics.ranking import positives_by_threshold

_MAX_THRESHOLD = 1.001  # `best_threshold` can return a number just above 1, at which no case is positive.


class _Confusion(NamedTuple):
    """The true and false positives and negatives, each with one entry for every candidate threshold."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray

    def f_score(self, beta: float) -> np.ndarray:
        return ClassCounts(self.tp, self.tp + self.fp, self.tp + self.fn).f_score(beta)

    def matthews(self) -> np.ndarray:
        tp, fp, fn, tn = self
        return (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))


# Only the position of the maximum matters, so the accuracies leave out their constant denominators.
_CRITERIA: dict[str, Callable[[_Confusion], np.ndarray]] = {
    "f1": lambda counts: counts.f_score(1),
    "f2": lambda counts: counts.f_score(2),
    "accuracy": lambda counts: counts.tp + counts.tn,
    "balanced_accuracy": lambda counts: counts.tp / (counts.tp + counts.fn) + counts.tn / (counts.tn + counts.fp),
    "matthews": _Confusion.matthews,
}


def best_threshold(cases: Cases, metric: str) -> float:
    """Return the threshold at which `metric` is highest. Of equally good thresholds it returns the highest."""
    criterion = _CRITERIA[known_name("metric for a threshold", metric, _CRITERIA)]
    probabilities = _positive_probabilities(cases.data, "best_threshold").ravel()
    if metric in ("f1", "f2"):
        cases.data.warn_of_unclear_positive(f"The best threshold for {metric!r}")
    has_weight = cases.weights > 0
    tp, fp, thresholds = positives_by_threshold(
        probabilities[has_weight], cases.actual[has_weight], cases.weights[has_weight]
    )
    if not (tp[-1] and fp[-1]):
        raise DataError("best_threshold needs cases of both classes, but these rows have only one.")

    # One more candidate lies just above every probability, where no case is predicted to be positive.
    above_all = np.nextafter(thresholds[0], thresholds.dtype.type(2))
    thresholds = np.append(above_all, thresholds)
    tp = np.append(0.0, tp)
    fp = np.append(0.0, fp)
    with np.errstate(invalid="ignore"):
        scores = criterion(_Confusion(tp=tp, fp=fp, fn=tp[-1] - tp, tn=fp[-1] - fp))
    return float(thresholds[np.nan_to_num(scores, nan=-np.inf).argmax()])


def with_threshold(data: PredictionData, threshold: float) -> PredictionData:
    """Return the data decoded as the positive class wherever its probability is at least `threshold`."""
    probabilities = _positive_probabilities(data, "with_threshold")
    is_positive = probabilities >= number_within("threshold", threshold, 0, _MAX_THRESHOLD)
    decoded = np.array(data.class_names)[is_positive.astype(int)]
    return replace(data, decoded=decoded.reshape(data.decoded.shape))


def _positive_probabilities(data: PredictionData, method: str) -> np.ndarray:
    data.require(method, allowed_tasks=("binary", "multiclass"), needs=())
    num_classes = len(data.class_names)
    if num_classes != 2:
        raise DataError(f"{method} is for two classes, but there are {num_classes}. See plot_roc and report.")
    probabilities = data.preds
    if data.from_logits:  # In float32, every confident prediction would round to 1.
        probabilities = tasks.probabilities(data.single_task, data.outputs.astype(float))
    return probabilities if data.task == "binary" else probabilities[..., 1]
