"""A classifier's predictions as a flat list of cases, and the counts that follow from it."""

from dataclasses import dataclass

import numpy as np

from fitkit.analysis.prediction_data import SINGLE_LABEL_TASKS, ClassName, PredictionData
from fitkit.base.arguments import known_name
from fitkit.base.tasks import Task
from fitkit.errors import DataError

_MAX_CLASSES_IN_A_MATRIX = 10_000
_AXIS_TO_NORMALIZE = {"true": 1, "pred": 0, "all": None}


@dataclass(frozen=True, eq=False)
class Cases:
    """The decisions of a classifier. A case is a row, or a position or pixel if a row has a target for each.

    Attributes:
        data: The predictions, without their ignored positions.
        actual: Each case's true class number. For a multilabel task it has a column of 0 or 1 for each label.
        predicted: Each case's predicted class number, in the same form.
        weights: Each case's weight. Without row weights these are integers, so that counts are integers too.
    """

    data: PredictionData
    actual: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_data(
        cls, data: PredictionData, method: str, allowed_tasks: tuple[Task, ...] = SINGLE_LABEL_TASKS
    ) -> "Cases":
        """Return the cases, or raise a DataError that says why the public `method` cannot use these predictions."""
        data.require(method, allowed_tasks=allowed_tasks)
        data = data.by_position().without_ignored()
        data.require(method)
        row_has_nan = np.isnan(data.preds).reshape(data.num_rows, -1).any(1)
        if row_has_nan.any():
            raise DataError(
                f"{method} cannot place row {data.indices[row_has_nan][0]}, whose outputs are not finite. Look at its "
                "inputs, or leave such rows out with a mask."
            )

        actual = data.encoded("targets")
        if data.task != "multiclass":
            actual = actual > 0.5
        elif data.are_soft_labels(actual):
            actual = actual.argmax(-1)
        shape = data.outputs.shape if data.task == "multilabel" else (-1,)
        actual = actual.reshape(shape).astype(np.int64)
        predicted = data.encoded("decoded").reshape(shape).astype(np.int64)

        row_weights = np.ones(data.num_rows, int) if data.weights is None else data.weights.astype(float)
        if not row_weights.any():
            raise DataError(f"{method} needs a row that counts, but the weights of these rows are all 0.")
        cases_per_row = len(actual) // data.num_rows
        return cls(data, actual, predicted, np.repeat(row_weights, cases_per_row))

    @property
    def num_classes(self) -> int:
        return len(self.data.class_names)

    def confusion_matrix(self, normalize: str | None = None) -> np.ndarray:
        """Return the total weight of each pair of an actual class (the row) and a predicted class (the column)."""
        size = self.num_classes
        if size > _MAX_CLASSES_IN_A_MATRIX:
            raise DataError(
                f"A matrix holds at most {_MAX_CLASSES_IN_A_MATRIX:,} classes, not {size:,}. Use most_confused()."
            )
        matrix = _weighted_counts(self._matrix_cells(), self.weights, size * size).reshape(size, size)
        if normalize is None:
            return matrix
        axis = _AXIS_TO_NORMALIZE[known_name("value of normalize", normalize, _AXIS_TO_NORMALIZE)]
        totals = matrix.sum(axis, keepdims=True)
        return matrix / np.where(totals > 0, totals, 1)

    def mistakes(self) -> list[tuple[ClassName, ClassName, float]]:
        """Return (actual, predicted, count) for each kind of mistake, the commonest first. It builds no matrix."""
        is_wrong = (self.actual != self.predicted) & (self.weights > 0)
        cells, cell_of_case = np.unique(self._matrix_cells()[is_wrong], return_inverse=True)
        counts = _weighted_counts(cell_of_case, self.weights[is_wrong], len(cells))
        names = self.data.class_names
        mistakes = []
        for index in np.argsort(-counts, kind="stable"):
            actual, predicted = divmod(cells[index], len(names))
            mistakes.append((names[actual], names[predicted], counts[index].item()))
        return mistakes

    def class_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the total weight of each class's true positives, predicted cases and actual cases."""
        weights = self.weights
        if self.actual.ndim > 1:  # There is a column for each label.
            return weights @ (self.actual & self.predicted), weights @ self.predicted, weights @ self.actual
        is_right = self.actual == self.predicted
        return (
            _weighted_counts(self.actual[is_right], weights[is_right], self.num_classes),
            _weighted_counts(self.predicted, weights, self.num_classes),
            _weighted_counts(self.actual, weights, self.num_classes),
        )

    def accuracy(self) -> float:
        """Return the weighted share of right cases. A multilabel case is right only if all of its labels are."""
        is_right = (self.actual == self.predicted).reshape(len(self.weights), -1).all(1)
        return float(np.average(is_right, weights=self.weights))

    def _matrix_cells(self) -> np.ndarray:
        """Return each case's index in the flattened confusion matrix."""
        return self.actual * self.num_classes + self.predicted


def _weighted_counts(numbers: np.ndarray, weights: np.ndarray, length: int) -> np.ndarray:
    return np.bincount(numbers, weights, length).astype(weights.dtype)
