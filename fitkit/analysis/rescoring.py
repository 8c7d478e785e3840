"""Computing the loss or any metric from outputs that are on the host already."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.base.trees import Leaf
from fitkit.data.batch import float32_remainder
from fitkit.errors import warn
from fitkit.losses.argument_names import describe_swap
from fitkit.losses.dependence import dependence_of
from fitkit.metrics.base import Batch, FromRows, Metric, Totals, as_score, traits_of
from fitkit.metrics.confusion import CountMetric
from fitkit.metrics.names import resolve_metric
from fitkit.metrics.positive_class import depends_on_positive_class
from fitkit.metrics.whole_set import FromNumpy, WholeSet, WholeSetMetric
from fitkit.tracing.strictness import lenient

MetricLike: TypeAlias = str | Metric | Callable[..., Any]

_OUTPUT_VALUES_PER_BLOCK = 1 << 20


def score(data: PredictionData, metric: MetricLike) -> float | str:
    """Return the value of "loss" or of a metric, with a warning if a metric is NaN."""
    if isinstance(metric, str) and metric == "loss":
        return _mean_loss(data)
    resolved = resolve_metric(metric)
    data.require(f"The metric {resolved.name!r}", allowed_tasks=traits_of(resolved).tasks)
    data = data.by_position()
    if isinstance(resolved, FromRows | FromNumpy):
        _warn_of_argument_order(resolved, data.targets)
    if depends_on_positive_class(resolved):
        data.warn_of_unclear_positive(f"The metric {resolved.name!r}")
    with np.errstate(all="ignore"):
        value = _metric_value(data, resolved)
    if isinstance(value, float) and math.isnan(value):
        warn(f"The score {resolved.name!r} is undefined for these rows, so it is NaN. Does each class occur?")
    return value


def _warn_of_argument_order(metric: FromRows | FromNumpy, targets: Leaf) -> None:
    if finding := describe_swap(metric.function, targets, passes_outputs_first=isinstance(metric, FromRows)):
        warn(f"The metric {metric.name!r} {finding} If you mean this, pass lambda a, b: function(a, b).")


def _mean_loss(data: PredictionData) -> float:
    data.require("score('loss')", needs=("losses",))
    if data.parts:
        return sum(part.loss_weight * _mean_loss(part) for part in data.parts.values())
    row_weights = np.ones(data.num_rows)
    for factors in (data.weights, data.loss_denominators):
        if factors is not None:
            row_weights = row_weights * factors
    return float(np.average(np.asarray(data.losses, float), weights=row_weights))


def _metric_value(data: PredictionData, metric: Metric) -> float | str:
    if isinstance(metric, CountMetric):
        data = data.with_ignored_labels_absent()
    if not isinstance(metric, WholeSetMetric):  # A whole-set metric leaves out the ignored positions itself.
        data = data.without_ignored()
    if traits_of(metric).needs_classes and np.isnan(data.preds).any():
        return math.nan
    if isinstance(metric, WholeSetMetric):
        rows = data.as_whole_set()
        # This measures nothing, but lets the metric refuse data that it cannot score, as it would in a fit.
        metric.measure(Batch(rows.outputs, rows.encoded, rows.task, rows.weights))  # type: ignore[arg-type]
        return as_score(metric.score(rows))
    return as_score(metric.compute(_totals(data, metric)))


def _needs_all_rows(metric: Metric, rows: WholeSet) -> bool:
    return isinstance(metric, FromRows) and dependence_of(metric.values, rows.outputs, rows.encoded).needs_the_batch


@lenient()
def _totals(data: PredictionData, metric: Metric) -> Totals:
    """Return the metric's merged totals. It measures the rows in blocks, to bound the device memory that it takes."""
    rows = data.as_whole_set()
    weights = None if rows.weights is None else rows.weights.astype(float)
    remainder = float32_remainder(rows.encoded) if traits_of(metric).needs_exact_targets else None
    predicted = None if rows.task == "regression" else data.encoded("decoded")
    outputs = data.point_outputs if data.quantiles and traits_of(metric).needs_arrays else rows.outputs
    arrays = (outputs, rows.encoded, weights, remainder, predicted)

    @jax.jit
    def measure(block: list[Leaf]) -> dict[str, jax.Array]:
        outputs, targets, weights, remainder, predicted = block
        sums = metric.measure(Batch(outputs, targets, rows.task, weights, remainder, predicted))
        return {key: jnp.asarray(value, float)[None] for key, value in sums.items()}  # `merge` takes an axis of steps.

    num_rows = len(rows.outputs)
    rows_per_block = max(2, _OUTPUT_VALUES_PER_BLOCK * num_rows // rows.outputs.size)
    if rows_per_block < num_rows and _needs_all_rows(metric, rows):
        rows_per_block = num_rows  # The mean of its values for the blocks would be another number.
    totals = None
    for start in range(0, num_rows, rows_per_block):
        block = [None if array is None else array[start : start + rows_per_block] for array in arrays]
        sums = measure(block)
        totals = metric.merge(totals, {key: np.asarray(value, float) for key, value in sums.items()})
    return cast(Totals, totals)  # There is at least one block.
