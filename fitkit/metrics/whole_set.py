"""Metrics that need every row at once. They run on the host, and for validation and test sets only."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fitkit.base import tasks
from fitkit.base.arguments import known_name
from fitkit.errors import DataError, warn
from fitkit.losses.rowwise import name_of
from fitkit.metrics.base import Batch, BuiltIn, Sums, given_weights

# A function of (targets, predictions), and perhaps of sample_weight, as scikit-learn's metrics are.
ScoreFunction = Callable[..., float | str]


@dataclass(frozen=True, eq=False)
class WholeSet:
    """The outputs and targets of all rows of a set, on the host.

    Attributes:
        outputs: What the model returned. For a classifier these are logits.
        targets: The targets as the user gave them.
        encoded: The targets with class numbers in place of text labels.
        weights: The row weights, or None if the data has none.
        task: How to read the outputs.
        classes: The text label of each class number, or None if the labels are numbers.
        given_decoded: Answers that overrule the outputs, as after a chosen threshold.
        ignore_index: The label of the positions that do not count, if there is one.
        raw_outputs: What the model returned, if that was probabilities. `outputs` then has their logits.
    """

    outputs: np.ndarray
    targets: np.ndarray
    encoded: np.ndarray
    weights: np.ndarray | None
    task: tasks.Task
    classes: tuple[str, ...] | None
    given_decoded: np.ndarray | None = None
    ignore_index: int | None = None
    raw_outputs: np.ndarray | None = None

    @property
    def decoded(self) -> np.ndarray:
        """The model's answers in the user's terms, such as text labels."""
        if self.given_decoded is not None:
            return self.given_decoded.copy()
        return tasks.decode(self.task, self.outputs, self.classes, self.targets.shape)

    @property
    def is_one_hot(self) -> bool:
        """Whether the targets have a value for each class, in place of a label."""
        return self.task == "multiclass" and self.targets.shape == self.outputs.shape

    @property
    def has_sorted_classes(self) -> bool:
        """Whether the class numbers rise with the labels, as they do unless the user chose another order."""
        if self.targets is self.encoded:
            return True
        _, first_places = np.unique(self.targets, return_index=True)
        numbers = self.encoded.ravel()[first_places]
        return not (numbers[1:] < numbers[:-1]).any()

    def float_weights(self) -> np.ndarray:
        """Return the row weights in float64. All are 1 if the data has no weights."""
        if self.weights is None:
            return np.ones(len(self.outputs))
        return self.weights.astype(np.float64)

    def without_ignored(self) -> "WholeSet":
        """Return a set with a row for each position that is not ignored, or this set if it has no `ignore_index`."""
        if self.ignore_index is None:
            return self
        arrays = (self.outputs, self.targets, self.encoded, self.weights, self.given_decoded)
        outputs, targets, encoded, weights, decoded = tasks.real_positions(arrays, self.encoded, self.ignore_index)
        return WholeSet(outputs, targets, encoded, weights, self.task, self.classes, decoded)


class WholeSetMetric(BuiltIn):
    """The base class of metrics that cannot be added up batch by batch. They define `score`, not `compute`."""

    def measure(self, batch: Batch) -> Sums:
        """Return no sums. A subclass may check the batch here, so that a mistake shows before training begins."""
        return {}

    def score(self, rows: WholeSet) -> float | str:
        """Return the score of the whole set, which is NaN if it is undefined."""
        raise NotImplementedError


class FromNumpy(WholeSetMetric):
    """The metric that `from_numpy` returns."""

    def __init__(self, function: ScoreFunction, on: str, name: str, higher_is_better: bool | None, format: str) -> None:
        self.function = function
        self._on = on
        self.name = name
        self.higher_is_better = higher_is_better
        self.format = format

    def measure(self, batch: Batch) -> Sums:
        if given_weights(batch) is not None:
            try:
                inspect.signature(self.function).bind(None, None, sample_weight=None)
            except (TypeError, ValueError):
                raise DataError(
                    f"The data has row weights, but the function of the metric {self.name!r} cannot take them. "
                    "Give it a sample_weight argument."
                ) from None
        return {}

    def score(self, rows: WholeSet) -> float | str:
        rows = rows.without_ignored()
        predictions = self._predictions(rows)
        needs_labels = rows.is_one_hot and self._on == "decoded"
        targets = rows.targets.argmax(-1) if needs_labels else rows.targets.copy()
        if self._on != "decoded" and not rows.has_sorted_classes:
            targets = self._targets_for_unsorted_classes(rows)
        if tasks.same_but_for_trailing_ones(predictions.shape, targets.shape):
            shape = tasks.without_trailing_ones(targets.shape)
            predictions = predictions.reshape(shape)
            targets = targets.reshape(shape)
        if rows.weights is None:
            return self.function(targets, predictions)
        return self.function(targets, predictions, sample_weight=rows.float_weights())

    def _targets_for_unsorted_classes(self, rows: WholeSet) -> np.ndarray:
        """Return the function's first argument. scikit-learn takes scores to be in the order of the sorted labels."""
        mentioned = _mentioned_by(self.function)
        labels = np.unique(rows.targets).tolist()
        names_a_class = any(isinstance(value, str) and value in (*labels, "labels", "pos_label") for value in mentioned)
        if not names_a_class and is_from_sklearn(self.function):
            return rows.encoded.copy()
        if not names_a_class and any(map(is_from_sklearn, mentioned)):
            warn(
                f"The metric {self.name!r} gives scores to scikit-learn, which takes them to be in the order of the "
                "sorted labels, but the model's classes have another order. Pass scikit-learn's function itself to "
                f"from_numpy, or name the class in yours, as in targets == {labels[0]!r}."
            )
        return rows.targets.copy()

    def _predictions(self, rows: WholeSet) -> np.ndarray:
        """Return the function's second argument, with any floats as float64."""
        predictions = rows.decoded if self._on == "decoded" else rows.outputs
        if self._on == "outputs" and rows.raw_outputs is not None:
            predictions = rows.raw_outputs
        if predictions.dtype.kind in "fV":  # NumPy gives bfloat16 the kind "V".
            predictions = predictions.astype(np.float64)
        if self._on == "preds":
            return tasks.probabilities(rows.task, predictions)
        return predictions


def is_from_sklearn(function: object) -> bool:
    """Return whether a value is a function or a module of scikit-learn, or a `functools.partial` of such a function."""
    unwrapped = getattr(function, "func", function)
    module = unwrapped.__name__ if inspect.ismodule(unwrapped) else getattr(unwrapped, "__module__", "")
    return str(module).startswith("sklearn.")


def _mentioned_by(function: ScoreFunction) -> list[object]:
    """Return the constants, keywords and outer values that a user's function uses, or a partial's keywords."""
    if is_from_sklearn(function) or not inspect.isfunction(function):
        return list(getattr(function, "keywords", ()))
    outer = inspect.getclosurevars(function)
    values = [*function.__code__.co_consts, *outer.globals.values(), *outer.nonlocals.values()]
    return [item for value in values for item in (value if isinstance(value, tuple | list) else [value])]


def from_numpy(
    function: ScoreFunction,
    name: str | None = None,
    higher_is_better: bool | None = None,
    *,
    on: str = "decoded",
    format: str = ".4f",
) -> WholeSetMetric:
    """Return a metric that calls a NumPy function, such as one of scikit-learn's, once for a whole set.

    It scores validation and test sets, but not training sets.

    Args:
        function: A function of `(targets, predictions)` that returns a number or text. If the data has row weights,
            they are passed as `sample_weight`.
        name: The score's name. The default is the function's name.
        higher_is_better: Whether a higher score is better, or None if neither direction is.
        on: What the predictions are: "decoded" for labels or values, "preds" for probabilities, or "outputs" for
            what the model returned.
        format: The format specification with which displays show the score.

    >>> def worst_error(targets, predictions):
    ...     return abs(targets - predictions).max()
    >>> from_numpy(worst_error, higher_is_better=False).name
    'worst_error'
    """
    if not callable(function):
        raise TypeError(f"from_numpy needs a function of (targets, decoded), but got {function!r}.")
    on = known_name("value of on", on, ("decoded", "preds", "outputs"))
    return FromNumpy(function, on, name or name_of(function), higher_is_better, format)
