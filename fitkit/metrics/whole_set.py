"""Metrics that need every row at once. They run on the host, for validation and test sets only."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fitkit.base import tasks
from fitkit.base.arguments import known_name
from fitkit.errors import DataError
from fitkit.losses.rowwise import name_of
from fitkit.metrics.base import Batch, BuiltIn, given_weights


@dataclass(frozen=True, eq=False)
class WholeSet:
    """`targets` are the user's own, and `encoded` has numbers in place of text labels."""

    outputs: np.ndarray
    targets: np.ndarray
    encoded: np.ndarray
    weights: np.ndarray | None
    task: tasks.Task
    classes: tuple[str, ...] | None
    given_decoded: np.ndarray | None = None
    ignore_index: int | None = None

    def without_ignored(self) -> "WholeSet":
        if self.ignore_index is None:
            return self
        arrays = (self.outputs, self.targets, self.encoded, self.weights, self.given_decoded)
        outputs, targets, encoded, weights, decoded = tasks.real_positions(arrays, self.encoded, self.ignore_index)
        return WholeSet(outputs, targets, encoded, weights, self.task, self.classes, decoded)

    @property
    def decoded(self) -> np.ndarray:
        if self.given_decoded is not None:
            return self.given_decoded.copy()
        return tasks.decode(self.task, self.outputs, self.classes, self.targets.shape)

    @property
    def is_one_hot(self) -> bool:
        return self.task == "multiclass" and self.targets.shape == self.outputs.shape


class WholeSetMetric(BuiltIn):
    def measure(self, batch: Batch) -> dict[str, Any]:
        return {}

    def score(self, rows: WholeSet) -> float | str:
        raise NotImplementedError


class _FromNumpy(WholeSetMetric):
    def __init__(self, function: Callable[..., Any], on: str, name: str, higher_is_better: bool | None, format: str):
        self._function, self._on = function, on
        self.name, self.higher_is_better, self.format = name, higher_is_better, format

    def measure(self, batch: Batch) -> dict[str, Any]:
        if given_weights(batch) is not None:
            try:
                inspect.signature(self._function).bind(None, None, sample_weight=None)
            except (TypeError, ValueError):
                raise DataError(
                    f"The data has row weights, but the function of the metric {self.name!r} cannot take them. "
                    "Give it a sample_weight argument."
                ) from None
        return {}

    def score(self, rows: WholeSet) -> float | str:
        rows = rows.without_ignored()
        values = rows.decoded if self._on == "decoded" else rows.outputs
        values = values.astype(np.float64) if values.dtype.kind in "fV" else values
        values = tasks.probabilities(rows.task, values) if self._on == "preds" else values
        targets = rows.targets.argmax(-1) if rows.is_one_hot and self._on == "decoded" else rows.targets.copy()
        if tasks.same_but_for_trailing_ones(values.shape, targets.shape):
            values, targets = (a.reshape(tasks.without_trailing_ones(a.shape)) for a in (values, targets))
        weights = {} if rows.weights is None else {"sample_weight": rows.weights.astype(np.float64)}
        return self._function(targets, values, **weights)


def from_numpy(
    function: Callable[..., Any],
    name: str | None = None,
    higher_is_better: bool | None = None,
    *,
    on: str = "decoded",
    format: str = ".4f",
) -> WholeSetMetric:
    """A metric that calls `function(targets, decoded)` once for a whole validation or test set.

    `on="preds"` passes probabilities instead, and `on="outputs"` the raw outputs. Row weights are passed as
    `sample_weight`. The result may be a number or text.
    """
    if not callable(function):
        raise TypeError(f"from_numpy needs a function of (targets, decoded), but got {function!r}.")
    on = known_name("value of on", on, ("decoded", "preds", "outputs"))
    return _FromNumpy(function, on, name or name_of(function), higher_is_better, format)
