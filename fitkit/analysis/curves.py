"""ROC and precision-recall curves: one for each class against the rest, or for two classes that of the second."""

from collections.abc import Iterator

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.analysis.prediction_data import ClassName
from fitkit.errors import DataError
from fitkit.metrics.ranking import AUROC, AveragePrecision, positives_by_threshold, ranked_columns
from fitkit.render.plots.classes import Curve


def roc_curves(cases: Cases) -> list[Curve]:
    """Return each class's true positive rate against its false positive rate, with the area under the curve."""
    curves = []
    for name, true_positives, false_positives in _positives_by_class(cases):
        false_positive_rate = np.append(0, false_positives) / false_positives[-1]
        true_positive_rate = np.append(0, true_positives) / true_positives[-1]
        area = AUROC().area(true_positives, false_positives)
        curves.append(Curve(name, false_positive_rate, true_positive_rate, area))
    return curves


def precision_recall_curves(cases: Cases) -> list[Curve]:
    """Return each class's precision against its recall, with the average precision."""
    curves = []
    for name, true_positives, false_positives in _positives_by_class(cases):
        recall = np.append(0, true_positives) / true_positives[-1]
        precision = np.append(1, true_positives / (true_positives + false_positives))
        area = AveragePrecision().area(true_positives, false_positives)
        curves.append(Curve(name, recall, precision, area))
    return curves


def _positives_by_class(cases: Cases) -> Iterator[tuple[ClassName, np.ndarray, np.ndarray]]:
    """Yield each class with its true and false positives at every threshold, from the highest to the lowest.

    A class that has all of the cases, or none, has no curve and is left out.
    """
    scores, is_in_class = ranked_columns(cases.data.as_whole_set())
    has_weight = cases.weights > 0
    scores = scores[has_weight]
    is_in_class = is_in_class[has_weight]
    weights = cases.weights[has_weight]
    if not (is_in_class.any(0) & ~is_in_class.all(0)).any():
        raise DataError("A curve needs cases both in and outside a class, but these rows have only one kind.")

    names = cases.data.class_names[-scores.shape[1] :]  # Two classes share one column, which is the second's.
    for column, name in enumerate(names):
        true_positives, false_positives, _ = positives_by_threshold(scores[:, column], is_in_class[:, column], weights)
        if true_positives[-1] and false_positives[-1]:
            yield name, true_positives, false_positives
