"""A classifier's answers as a flat list of cases, and the counts and curves that follow from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.base import tasks
from fitkit.base.arguments import known_name
from fitkit.base.tasks import Task
from fitkit.errors import DataError
from fitkit.metrics.confusion import ClassCounts
from fitkit.metrics.ranking import AUROC, AveragePrecision, positives_by_threshold, ranked_columns
from fitkit.metrics.whole_set import WholeSet
from fitkit.render.plots.classes import Curve

SINGLE_LABEL: tuple[Task, ...] = ("multiclass", "binary")
ANY_CLASSES: tuple[Task, ...] = (*SINGLE_LABEL, "multilabel")
_MOST_CLASSES_IN_A_MATRIX = 10_000


def whole_set(answers: PredictionData) -> WholeSet:
    assert answers.targets is not None
    encoded = answers.encoded("targets")
    about = (answers.task, None, answers.decoded, answers.ignore_index)
    return WholeSet(answers.logits(), answers.targets, encoded, answers.weights, *about)


@dataclass(frozen=True, eq=False)
class Cases:
    """A case is a row, or a position in it. `actual` and `predicted` are class numbers, or a column per label."""

    answers: PredictionData
    actual: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, answers: PredictionData, method: str, of: tuple[Task, ...] = SINGLE_LABEL) -> "Cases":
        answers.require(method, of=of)
        (answers := answers.without_ignored()).require(method)
        if (bad := np.isnan(answers.preds).reshape(len(answers.preds), -1).any(1)).any():
            raise DataError(
                f"{method} cannot place row {answers.indices[bad][0]}, whose outputs are not finite. Look at its "
                "inputs, or leave such rows out with a mask."
            )
        actual, predicted = answers.encoded("targets"), answers.encoded("decoded")
        if answers.task != "multiclass":
            actual = actual > 0.5
        elif actual.shape == answers.outputs.shape:
            actual = actual.argmax(-1)
        shape = answers.outputs.shape if answers.task == "multilabel" else (-1,)
        actual, predicted = (numbers.reshape(shape).astype(np.int64) for numbers in (actual, predicted))
        weights = np.ones(len(answers.outputs), int) if answers.weights is None else answers.weights.astype(float)
        if not weights.any():
            raise DataError(f"{method} needs a row that counts, but the weights of these rows are all 0.")
        return cls(answers, actual, predicted, np.repeat(weights, len(actual) // len(weights)))

    def _count(self, numbers: np.ndarray, length: int, where: Any = slice(None)) -> np.ndarray:
        return np.bincount(numbers[where], self.weights[where], length).astype(self.weights.dtype)

    def confusion(self, normalize: str | None = None) -> np.ndarray:
        count = len(self.answers.names)
        if count > _MOST_CLASSES_IN_A_MATRIX:
            raise DataError(
                f"A matrix holds at most {_MOST_CLASSES_IN_A_MATRIX:,} classes, not {count:,}. Use most_confused()."
            )
        matrix = self._count(self.actual * count + self.predicted, count * count).reshape(count, count)
        if normalize is None:
            return matrix
        axes = {"true": 1, "pred": 0, "all": None}
        totals = matrix.sum(axes[known_name("value of normalize", normalize, axes)], keepdims=True)
        return matrix / np.where(totals > 0, totals, 1)

    def mistakes(self) -> list[tuple[Any, Any, Any]]:
        names, wrong = self.answers.names, (self.actual != self.predicted) & (self.weights > 0)
        pairs, which = np.unique((self.actual * len(names) + self.predicted)[wrong], return_inverse=True)
        counts = np.bincount(which, self.weights[wrong], len(pairs)).astype(self.weights.dtype)
        order = np.argsort(-counts, kind="stable")
        return [(names[pairs[i] // len(names)], names[pairs[i] % len(names)], counts[i].item()) for i in order]

    def counts(self) -> np.ndarray:
        """Each class's hits, predictions and cases."""
        if self.actual.ndim > 1:
            marks = (self.actual & self.predicted, self.predicted, self.actual)
            return np.array([self.weights @ values for values in marks])
        length = len(self.answers.names)
        hits = self._count(self.actual, length, self.actual == self.predicted)
        return np.array([hits, self._count(self.predicted, length), self._count(self.actual, length)])

    def accuracy(self) -> float:
        is_right = (self.actual == self.predicted).reshape(len(self.weights), -1).all(1)
        return float(np.average(is_right, weights=self.weights))

    def curves(self, *, is_roc: bool) -> Iterator[Curve]:
        """One for each class against the rest; for two classes, that of the second."""
        scores, truths = ranked_columns(whole_set(self.answers))
        counts = self.weights > 0
        if not (truths[counts].any(0) & ~truths[counts].all(0)).any():
            raise DataError("A curve needs cases both in and outside a class, but these rows have only one kind.")
        for name, score, truth in zip(self.answers.names[-scores.shape[1] :], scores.T, truths.T, strict=True):
            true, false, _ = positives_by_threshold(score[counts], truth[counts], self.weights[counts])
            if true[-1] and false[-1]:
                recall = np.append(0, true) / true[-1]
                if is_roc:
                    yield Curve(name, np.append(0, false) / false[-1], recall, AUROC().area(true, false))
                else:
                    yield Curve(name, recall, np.append(1, true / (true + false)), AveragePrecision().area(true, false))

    def best_threshold(self, metric: str) -> float:
        formula = _BY_COUNTS[known_name("metric for a threshold", metric, _BY_COUNTS)]
        chances, counts = positive_chances(self.answers, "best_threshold").ravel(), self.weights > 0
        true, false, limits = positives_by_threshold(chances[counts], self.actual[counts], self.weights[counts])
        if not (true[-1] and false[-1]):
            raise DataError("best_threshold needs cases of both classes, but these rows have only one.")
        true, false = np.append(0.0, true), np.append(0.0, false)
        with np.errstate(invalid="ignore"):
            merits = formula(true, false, true[-1] - true, false[-1] - false)
        above_all = np.nextafter(limits[0], limits.dtype.type(2))
        return float(np.append(above_all, limits)[np.nan_to_num(merits, nan=-np.inf).argmax()])


def positive_chances(answers: PredictionData, method: str) -> np.ndarray:
    answers.require(method, of=("binary", "multiclass"), needs=())
    if len(answers.names) != 2:
        raise DataError(f"{method} is for two classes, but there are {len(answers.names)}. See plot_roc and report.")
    # In float32 every confident answer would be 1.
    preds = tasks.probabilities(answers.task, answers.outputs.astype(float)) if answers.from_logits else answers.preds
    return preds if answers.task == "binary" else preds[..., 1]


_BY_COUNTS: dict[str, Callable[..., np.ndarray]] = {
    "f1": lambda tp, fp, fn, tn: ClassCounts(tp, tp + fp, tp + fn).f_score(1),
    "f2": lambda tp, fp, fn, tn: ClassCounts(tp, tp + fp, tp + fn).f_score(2),
    "accuracy": lambda tp, fp, fn, tn: tp + tn,
    "balanced_accuracy": lambda tp, fp, fn, tn: tp / (tp + fn) + tn / (tn + fp),
    "matthews": lambda tp, fp, fn, tn: (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)),
}
