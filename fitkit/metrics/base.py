"""The interface of a metric: each batch gives sums on the device, and the host adds them up in float64."""

from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fitkit.base.tasks import Task, is_real
from fitkit.base.trees import PyTree
from fitkit.losses.rowwise import RowFunction, call_aligned, name_of
from fitkit.losses.sums import accurate_sum, along_rows, as_float, count_of, per_row, weighted_sum

# What a metric measures of one batch, and what it has added up on the host. Checkpoints store the keys of the totals.
Sums = dict[str, Any]  # Arrays or numbers. A narrower type would refuse a user's dict[str, jax.Array].
Totals = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """One batch as `Metric.measure` sees it, inside the compiled step.

    Args:
        outputs: What the model returned. For a classifier these are logits.
        targets: The targets. Text labels arrive as class numbers.
        task: How to read the outputs: "multiclass", "binary", "multilabel" or "regression".
    """

    outputs: jax.Array
    targets: jax.Array
    task: Task
    # These are hidden from users' metrics. The built-in ones read them through the three functions below.
    _weights: jax.Array | None = None
    _remainder: jax.Array | None = None
    _predicted: jax.Array | None = None

    @property
    def weights(self) -> jax.Array:
        """The weight of each row. All are 1 if the data has no weights."""
        if self._weights is None:
            return jnp.ones(count_of(self.outputs))
        return self._weights


def given_weights(batch: Batch) -> jax.Array | None:
    """Return the row weights, or None if the data has none, which saves a multiplication by ones."""
    return batch._weights


def target_remainder(batch: Batch) -> jax.Array | None:
    """Return what rounding to the step's floats took from the targets, or None if it took nothing."""
    return batch._remainder


def given_predictions(batch: Batch) -> jax.Array | None:
    """Return the class numbers that overrule the outputs, as after a chosen threshold, or None."""
    return batch._predicted


def by_position(batch: Batch, ignore_index: int) -> Batch:
    """Return a batch with each position as a row of its own, whose weight is 0 if its label is `ignore_index`."""
    counted = is_real(batch.targets, ignore_index).ravel()
    num_positions = len(counted)
    outputs = batch.outputs.reshape(num_positions, -1) if batch.task == "multiclass" else batch.outputs.ravel()
    weights = jnp.repeat(batch.weights, num_positions // len(batch.outputs)) * counted
    targets = jnp.where(counted, batch.targets.ravel(), 0)
    return Batch(outputs, targets, batch.task, weights)


@dataclass(frozen=True)
class MetricTraits:
    """What a metric needs of the model and the data. The defaults, which ask for nothing, serve users' metrics.

    Attributes:
        tasks: The tasks that the metric can score.
        needs_arrays: Whether the outputs and the targets must each be one array, not a pytree.
        needs_classes: Whether the metric reads the outputs as the logits of classes.
        needs_exact_targets: Whether the metric uses `target_remainder`.
    """

    tasks: tuple[Task, ...] = get_args(Task)
    needs_arrays: bool = False
    needs_classes: bool = False
    needs_exact_targets: bool = False


class Metric:
    """The base class of all metrics. Subclass it for a score that is not a mean over the rows.

    A subclass sets `name`, and defines `measure` and `compute`. It keeps no state: `measure` returns each batch's
    sums, fitkit adds them up, and `compute` turns the totals into the score of the whole set.

    Attributes:
        name: The score's name in the history and in displays.
        higher_is_better: Whether a higher score is better, or None if neither direction is.
        format: The format specification with which displays show the score.

    >>> class Bias(Metric):
    ...     name = "bias"
    ...     def measure(self, batch):
    ...         return {"error": batch.weights @ (batch.outputs - batch.targets), "weight": batch.weights.sum()}
    ...     def compute(self, totals):
    ...         return totals["error"] / totals["weight"]
    """

    name: str
    higher_is_better: bool | None = None
    format: str = ".4f"
    _fitkit_traits = MetricTraits()  # Named so that no attribute of a user's subclass collides with it.

    def measure(self, batch: Batch) -> Sums:
        """Return one batch's sums by name, in shapes that do not depend on the number of rows. JAX traces it.

        Args:
            batch: The outputs, targets and row weights.
        """
        raise NotImplementedError

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        """Return the totals after further batches. The default adds; override it to keep a maximum, for example.

        Args:
            totals: The totals so far, or None before the first batch.
            batches: The results of `measure` for one or more batches, stacked on a first axis, in float64.
        """
        return {key: add_in_order(None if totals is None else totals[key], sums) for key, sums in batches.items()}

    def compute(self, totals: Totals) -> float | str:
        """Return the score, which is NaN if it is undefined. It runs on the host, with NumPy.

        Args:
            totals: The last result of `merge`.
        """
        raise NotImplementedError


def traits_of(metric: Metric) -> MetricTraits:
    """Return what `metric` needs of the model and the data."""
    return metric._fitkit_traits


def class_traits(*tasks: Task) -> MetricTraits:
    """Return the traits of a classification metric that can score these tasks."""
    return MetricTraits(tasks, needs_arrays=True, needs_classes=True)


class BuiltIn(Metric):
    """The base class of fitkit's own metrics, each of which takes a `name` to replace its usual one."""

    _fitkit_traits = MetricTraits(needs_arrays=True)

    def __init__(self, *, name: str | None = None) -> None:
        self.name = name or self.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"


class ClassMetric(BuiltIn):
    """The base class of metrics for classification."""

    higher_is_better = True
    _fitkit_traits = class_traits("binary", "multiclass", "multilabel")


class RowMean(BuiltIn):
    """The base class of metrics that are the weighted mean of a value for each row."""

    def rows(self, batch: Batch) -> jax.Array:
        """Return the value of each row. Any further axes are averaged."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> Sums:
        what = f"The metric {self.name}"
        num_rows = count_of(batch.outputs)
        weights = given_weights(batch)
        values = per_row(what, self.rows(batch), num_rows)
        total = weighted_sum(what, values, weights, num_rows)
        total_weight = num_rows if weights is None else accurate_sum(weights)
        return {"sum": total, "weight": total_weight}

    def compute(self, totals: Totals) -> float:
        return float(totals["sum"] / totals["weight"])


class FromRows(RowMean):
    """The metric that `from_rows` returns."""

    _fitkit_traits = MetricTraits()

    def __init__(self, function: RowFunction, name: str, higher_is_better: bool | None, format: str) -> None:
        self.function = function
        self.name = name
        self.higher_is_better = higher_is_better
        self.format = format

    def rows(self, batch: Batch) -> jax.Array:
        return self.values(batch.outputs, batch.targets)

    def values(self, outputs: PyTree, targets: PyTree) -> jax.Array:
        """Return what the function gives for a batch."""
        return call_aligned(self.function, outputs, targets)


def from_rows(
    function: RowFunction, name: str | None = None, higher_is_better: bool | None = None, *, format: str = ".4f"
) -> Metric:
    """Return a metric that is the weighted mean of a value for each row.

    Args:
        function: A function of `(outputs, targets)` that JAX can trace, and that returns a value for each row.
        name: The score's name. The default is the function's name.
        higher_is_better: Whether a higher score is better, or None if neither direction is.
        format: The format specification with which displays show the score.

    >>> def is_close(outputs, targets):
    ...     return abs(outputs - targets) < 0.5
    >>> from_rows(is_close, higher_is_better=True, format=".1%").name
    'is_close'
    """
    return FromRows(function, name or name_of(function), higher_is_better, format)


def column_sums(values: jax.Array, batch: Batch) -> jax.Array:
    """Return the sum over all axes but the last, weighted by the batch's row weights."""
    values = as_float(values)
    weights = given_weights(batch)
    if weights is not None:
        weights = along_rows(weights, values)
        values = jnp.where(weights > 0, values * weights, 0)
    return accurate_sum(values.reshape(-1, values.shape[-1]))


def add_in_order(total: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Return `total` plus the sum of `values` over their first axis.

    They are added one at a time, so the result is the same bit for bit however the steps were grouped into calls.
    """
    if total is not None:
        values = np.concatenate([total[None], values])
    return np.cumsum(values, axis=0)[-1].copy()


def as_score(value: ArrayLike | str | None) -> float | str:
    """Return what a metric computed as a plain float or string."""
    if isinstance(value, str):
        return str(value)
    if value is None or np.size(value) != 1:
        raise TypeError(f"a score is one number or a string, but it gave {value!r}")
    return float(np.reshape(value, ()))
