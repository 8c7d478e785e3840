"""Metrics for regression. The last axis holds the model's outputs, which are scored one by one and then averaged.

A float32 square overflows at 2e19, and a variance from raw sums is lost under a large offset. So each batch reports
sums of centred and rescaled values, and the host puts the centre and the scale back in float64.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import positive_number
from fitkit.base.tasks import same_but_for_trailing_ones
from fitkit.errors import ShapeError
from fitkit.losses.sums import accurate_sum, along_rows, as_float
from fitkit.metrics.base import Batch, BuiltIn, MetricTraits, Sums, Totals, column_sums, target_remainder
from fitkit.tracing.strictness import tolerating_nan


class _Columns(NamedTuple):
    """A batch's values as floats of one shape, with a column for each of the model's outputs.

    Attributes:
        outputs: The predictions. Those of a classifier are probabilities.
        targets: The targets, rounded to the step's floats.
        remainder: What that rounding took from the targets.
    """

    outputs: jax.Array
    targets: jax.Array
    remainder: jax.Array


class _RegressionMetric(BuiltIn):
    """A metric that compares the outputs with the targets as numbers."""

    higher_is_better = False
    _fitkit_traits = MetricTraits(("regression", "binary", "multilabel"), needs_arrays=True, needs_exact_targets=True)

    def _columns(self, batch: Batch) -> _Columns:
        outputs = as_float(batch.outputs)
        if batch.task != "regression":
            outputs = jax.nn.sigmoid(outputs)
        if not same_but_for_trailing_ones(outputs.shape, batch.targets.shape):
            raise ShapeError(
                f"The model returns {outputs.shape} but the targets are {batch.targets.shape}. The metric "
                f"{self.name!r} needs equal shapes: drop it, or write a function that picks what to compare."
            )
        shape = outputs.shape if outputs.ndim > 1 else (*outputs.shape, 1)
        remainder = target_remainder(batch)
        if remainder is None:
            remainder = jnp.zeros(shape)
        return _Columns(outputs.reshape(shape), as_float(batch.targets).reshape(shape), remainder.reshape(shape))

    def _errors(self, batch: Batch) -> jax.Array:
        columns = self._columns(batch)
        return columns.outputs - columns.targets - columns.remainder


def _column_weight(values: jax.Array, batch: Batch) -> jax.Array:
    """Return the total weight of the values in one column."""
    positions_per_row = math.prod(values.shape[1:-1])
    return accurate_sum(batch.weights) * positions_per_row


def _rescale(values: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Return the values scaled to lie from -1 to 1, and each column's scale. Rows of weight 0 become zeros."""
    values = jnp.where(along_rows(batch.weights, values) > 0, values, 0)
    scale = abs(values).max(tuple(range(values.ndim - 1)))
    scale = jnp.where((scale > 0) & jnp.isfinite(scale), scale, 1)
    return values / scale, scale


class _ErrorPowerMetric(_RegressionMetric):
    """A metric of the mean of `abs(error) ** _power`."""

    _power = 2

    def measure(self, batch: Batch) -> Sums:
        errors, scale = _rescale(self._errors(batch), batch)
        total = column_sums(abs(errors) ** self._power, batch)
        return {"sum": total, "scale": scale, "weight": _column_weight(errors, batch)}

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        unscaled = batches["sum"] * batches["scale"] ** self._power
        return super().merge(totals, {"sum": unscaled, "weight": batches["weight"]})

    def compute(self, totals: Totals) -> float:
        return float(totals["sum"].mean() / totals["weight"])


class MSE(_ErrorPowerMetric):
    """The mean squared error.

    Args:
        name: The score's name. The default is "mse".
    """

    name = "mse"


class MAE(_ErrorPowerMetric):
    """The mean absolute error.

    Args:
        name: The score's name. The default is "mae".
    """

    name = "mae"
    _power = 1


class RMSE(_ErrorPowerMetric):
    """The root of the mean squared error. For several outputs, it is the mean of their roots.

    Args:
        name: The score's name. The default is "rmse".
    """

    name = "rmse"

    def compute(self, totals: Totals) -> float:
        return float(np.sqrt(totals["sum"] / totals["weight"]).mean())


class MAPE(_ErrorPowerMetric):
    """The mean absolute percentage error, as a fraction: 0.1 means 10%. It is NaN if any target is 0.

    Args:
        name: The score's name. The default is "mape".
    """

    name = "mape"
    _power = 1

    def _errors(self, batch: Batch) -> jax.Array:
        targets = self._columns(batch).targets
        errors = super()._errors(batch)
        with tolerating_nan():
            return errors / jnp.where(targets == 0, jnp.nan, targets)


class PSNR(_ErrorPowerMetric):
    """The peak signal-to-noise ratio in decibels, from the mean squared error of the whole set.

    Args:
        data_range: The distance from the lowest possible value to the highest, such as 255 for 8-bit images.
        name: The score's name. The default is "psnr".
    """

    name = "psnr"
    higher_is_better = True
    format = ".2f"

    def __init__(self, data_range: float = 1.0, *, name: str | None = None) -> None:
        self.data_range = positive_number("data_range", data_range)
        super().__init__(name=name)

    def compute(self, totals: Totals) -> float:
        mean_squared_error = super().compute(totals)
        return float(20 * np.log10(self.data_range) - 10 * np.log10(mean_squared_error))


class _Centred(NamedTuple):
    """A batch's values about their mean.

    Attributes:
        deviations: The distances from the mean, divided by `scale`.
        scale: Each column's scale.
        mean_parts: Three rows whose sum is each column's mean. Only float64 can add them without loss.
    """

    deviations: jax.Array
    scale: jax.Array
    mean_parts: jax.Array


def _centre(values: jax.Array, remainder: jax.Array, batch: Batch) -> _Centred:
    """Centre `values + remainder`. One of the values is subtracted first, so a constant deviates by exactly 0."""

    def pivot_of(array: jax.Array) -> jax.Array:
        heaviest_row = array[batch.weights.argmax()]
        return heaviest_row.reshape(-1, array.shape[-1])[0]

    pivot = pivot_of(values)
    pivot_remainder = pivot_of(remainder)
    shifted, scale = _rescale((values - pivot) + (remainder - pivot_remainder), batch)
    weight = _column_weight(values, batch)
    mean = column_sums(shifted, batch) / jnp.where(weight > 0, weight, 1)
    return _Centred(shifted - mean, scale, jnp.stack([pivot, pivot_remainder, mean * scale]))


class _MomentMetric(_RegressionMetric):
    """A metric of variances and covariances.

    In the keys of its sums, which checkpoints store, "t" stands for the targets, "o" for the outputs and "e" for
    the errors. Two letters are a sum of products, so "to" is that of targets times outputs. A batch's sums are
    taken about its own means. The totals are taken about the first batch's means, "t_origin" and "o_origin".
    """

    higher_is_better = True

    def measure(self, batch: Batch) -> Sums:
        columns = self._columns(batch)
        targets = _centre(columns.targets, columns.remainder, batch)
        outputs = _centre(columns.outputs, jnp.zeros_like(columns.outputs), batch)
        errors, error_scale = _rescale(self._errors(batch), batch)
        products = {
            "tt": targets.deviations * targets.deviations,
            "oo": outputs.deviations * outputs.deviations,
            "to": targets.deviations * outputs.deviations,
            "ee": errors * errors,
        }
        product_sums = {key: column_sums(values, batch) for key, values in products.items()}
        return {
            **product_sums,
            "t_scale": targets.scale,
            "o_scale": outputs.scale,
            "e_scale": error_scale,
            "t_mean": targets.mean_parts,
            "o_mean": outputs.mean_parts,
            "weight": _column_weight(targets.deviations, batch),
        }

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        weight = batches["weight"][:, None]
        sums = {}
        origins = {}
        shifts = {"e": np.zeros(())}  # The errors are not centred.
        for variable in ("t", "o"):
            means = batches[f"{variable}_mean"].sum(1)
            origin = means[0] if totals is None else totals[f"{variable}_origin"]
            origins[f"{variable}_origin"] = origin
            shifts[variable] = means - origin
            sums[variable] = weight * shifts[variable]
        for first, second in (("t", "t"), ("o", "o"), ("t", "o"), ("e", "e")):
            about_batch_means = batches[first + second] * batches[f"{first}_scale"] * batches[f"{second}_scale"]
            sums[first + second] = about_batch_means + weight * shifts[first] * shifts[second]
        sums["weight"] = weight
        return super().merge(totals, sums) | origins


def _comoment(totals: Totals, first: str, second: str) -> np.ndarray:
    """Return the covariance of two of a `_MomentMetric`'s variables, times the total weight."""
    return totals[first + second] - totals[first] * totals[second] / totals["weight"]


class R2(_MomentMetric):
    """The coefficient of determination: the share of the targets' variance that the model explains.

    It is NaN if the targets are constant.

    Args:
        name: The score's name. The default is "r2".
    """

    name = "r2"

    def compute(self, totals: Totals) -> float:
        total_squares = _comoment(totals, "t", "t")
        explained = np.where(total_squares > 0, 1 - totals["ee"] / total_squares, np.nan)
        return float(explained.mean())


class Pearson(_MomentMetric):
    """The Pearson correlation of the outputs and the targets. It is NaN if either is constant.

    Args:
        name: The score's name. The default is "pearson".
    """

    name = "pearson"

    def compute(self, totals: Totals) -> float:
        spread = np.sqrt(_comoment(totals, "t", "t")) * np.sqrt(_comoment(totals, "o", "o"))
        correlations = np.where(spread > 0, _comoment(totals, "t", "o") / spread, np.nan)
        return float(correlations.mean())
