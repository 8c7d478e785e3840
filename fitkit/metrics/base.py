"""The metric protocol: sums over a batch on the device, added up in float64 on the host."""

from dataclasses import dataclass
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.tasks import Task, is_real
from fitkit.losses.rowwise import RowFunction, call_aligned, name_of
from fitkit.losses.sums import accurate_sum, as_float, count_of, per_row, weighted_sum

Totals = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """One batch as a metric sees it, inside the compiled step. Text labels arrive as class numbers."""

    outputs: jax.Array
    targets: jax.Array
    task: Task
    _weights: jax.Array | None = None
    _remainder: jax.Array | None = None
    _predicted: jax.Array | None = None  # Class numbers that overrule the outputs, as after a threshold.

    @property
    def weights(self) -> jax.Array:
        """One weight per row; ones if the data has none."""
        return jnp.ones(count_of(self.outputs)) if self._weights is None else self._weights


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
    real = is_real(batch.targets, ignore_index).ravel()
    outputs = batch.outputs.reshape(len(real), -1) if batch.task == "multiclass" else batch.outputs.ravel()
    weights = jnp.repeat(batch.weights, len(real) // len(batch.outputs)) * real
    return Batch(outputs, jnp.where(real, batch.targets.ravel(), 0), batch.task, weights)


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
    """A score of a whole set. Subclasses give `name`, `measure` and `compute`, and keep no state.

    `higher_is_better` is None if neither is. `format` shows the score in displays.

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

    def measure(self, batch: Batch) -> dict[str, Any]:
        """Return this batch's sums, as arrays whose shapes do not depend on the number of rows. Traced."""
        raise NotImplementedError

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        """Return new totals, given the old ones and further batches' sums stacked on a first axis."""
        return {key: add_in_order(None if totals is None else totals[key], sums) for key, sums in batches.items()}

    def compute(self, totals: Totals) -> float | str:
        """Turn the totals into the score, with NumPy. NaN means undefined."""
        raise NotImplementedError


def traits_of(metric: Metric) -> MetricTraits:
    """Return what `metric` needs of the model and the data."""
    return metric._fitkit_traits


def class_traits(*tasks: Task) -> MetricTraits:
    """Return the traits of a metric of classes that can score these tasks."""
    return MetricTraits(tasks, needs_arrays=True, needs_classes=True)


def add_in_order(total: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Add one at a time, so that the grouping of steps into calls changes no bit."""
    return np.cumsum(values if total is None else np.concatenate([total[None], values]), axis=0)[-1].copy()


def as_score(value: Any) -> float | str:
    if isinstance(value, str):
        return str(value)
    if np.size(value) != 1 or value is None:
        raise TypeError(f"a score is one number or a string, but it gave {value!r}")
    return float(np.reshape(value, ()))


class BuiltIn(Metric):
    _fitkit_traits = MetricTraits(needs_arrays=True)

    def __init__(self, *, name: str | None = None) -> None:
        self.name = name or self.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"


class ClassMetric(BuiltIn):
    higher_is_better = True
    _fitkit_traits = class_traits("binary", "multiclass", "multilabel")


def column_sums(values: jax.Array, batch: Batch) -> jax.Array:
    """The weighted sum over all axes but the last."""
    values = as_float(values)
    if batch._weights is not None:
        weights = batch._weights.reshape(-1, *[1] * (values.ndim - 1))
        values = jnp.where(weights > 0, values * weights, 0)
    return accurate_sum(values.reshape(-1, values.shape[-1]))


class RowMean(BuiltIn):
    """A metric that is the weighted mean of a value per row."""

    def rows(self, batch: Batch) -> Any:
        raise NotImplementedError

    def measure(self, batch: Batch) -> dict[str, Any]:
        what, count = f"The metric {self.name}", count_of(batch.outputs)
        total = weighted_sum(what, per_row(what, self.rows(batch), count), batch._weights, count)
        return {"sum": total, "weight": count if batch._weights is None else accurate_sum(batch._weights)}

    def compute(self, totals: Totals) -> float:
        return float(totals["sum"] / totals["weight"])


class _FromRows(RowMean):
    _fitkit_traits = MetricTraits()

    def __init__(self, function: RowFunction, name: str, higher_is_better: bool | None, format: str) -> None:
        self._function, self.name, self.higher_is_better, self.format = function, name, higher_is_better, format

    def rows(self, batch: Batch) -> Any:
        return call_aligned(self._function, batch.outputs, batch.targets)


def from_rows(
    function: RowFunction, name: str | None = None, higher_is_better: bool | None = None, *, format: str = ".4f"
) -> Metric:
    """The weighted mean of a traceable `function(outputs, targets)` that gives a value per row."""
    return _FromRows(function, name or name_of(function), higher_is_better, format)
