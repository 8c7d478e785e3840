"""Any metric, from outputs that are on the host already."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.analysis.cases import whole_set
from fitkit.analysis.prediction_data import PredictionData
from fitkit.data.batch import float32_remainder
from fitkit.errors import warn
from fitkit.metrics.base import Batch, Metric, as_score, traits_of
from fitkit.metrics.names import resolve_metric
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric

_VALUES_PER_BLOCK = 1 << 20


def score(answers: PredictionData, chosen: Any) -> Any:
    if isinstance(chosen, str) and chosen == "loss":
        answers.require("score('loss')", needs=("losses",))
        if answers.parts:
            return sum(part.loss_weight * score(part, chosen) for part in answers.parts.values())
        factors = [
            np.ones(len(answers.indices)),
            *(w for w in (answers.weights, answers.loss_denominators) if w is not None),
        ]
        return float(np.average(np.asarray(answers.losses, float), weights=np.prod(factors, 0)))
    metric = resolve_metric(chosen)
    answers.require(f"The metric {metric.name!r}", of=traits_of(metric).tasks)
    answers = answers if isinstance(metric, WholeSetMetric) else answers.without_ignored()
    rows = whole_set(answers)
    with np.errstate(all="ignore"):
        if traits_of(metric).needs_classes and np.isnan(answers.preds).any():
            value: Any = math.nan
        elif isinstance(metric, WholeSetMetric):
            metric.measure(Batch(rows.outputs, rows.encoded, rows.task, rows.weights))  # type: ignore[arg-type]
            value = as_score(metric.score(rows))
        else:
            value = as_score(metric.compute(_totals(metric, rows, answers)))
    if value != value:
        warn(f"The score {metric.name!r} is undefined for these rows, so it is NaN. Does each class occur?")
    return value


def _totals(metric: Metric, rows: WholeSet, answers: PredictionData) -> Any:
    @jax.jit
    def measure(outputs: Any, targets: Any, *rest: Any) -> dict[str, Any]:
        sums = metric.measure(Batch(outputs, targets, rows.task, *rest))
        return {key: jnp.asarray(value, float)[None] for key, value in sums.items()}

    weights = None if rows.weights is None else rows.weights.astype(float)
    remainder = float32_remainder(rows.encoded) if traits_of(metric).needs_exact_targets else None
    predicted = None if rows.task == "regression" else answers.encoded("decoded")
    arrays, totals = (rows.outputs, rows.encoded, weights, remainder, predicted), None
    size = max(2, _VALUES_PER_BLOCK * len(rows.outputs) // rows.outputs.size)
    for start in range(0, len(rows.outputs), size):
        sums = measure(*(None if array is None else array[start : start + size] for array in arrays))
        totals = metric.merge(totals, {key: np.asarray(value, float) for key, value in sums.items()})
    return totals
