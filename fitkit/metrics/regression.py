"""Metrics of values. The last axis holds the outputs, which are scored one by one and averaged.

A float32 square overflows at 2e19, and a variance from raw sums drowns in an offset. So each batch reports
sums of centred and rescaled values, and the host puts centre and scale back in float64.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import positive_number
from fitkit.base.tasks import same_but_for_trailing_ones
from fitkit.errors import ShapeError
from fitkit.losses.sums import accurate_sum, as_float
from fitkit.metrics.base import Batch, BuiltIn, MetricTraits, Totals, column_sums, target_remainder


class _ValueMetric(BuiltIn):
    higher_is_better = False
    _fitkit_traits = MetricTraits(("regression", "binary", "multilabel"), needs_arrays=True, needs_exact_targets=True)

    def _values(self, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Predictions, targets, and what float32 lost of the targets."""
        outputs = as_float(batch.outputs) if batch.task == "regression" else jax.nn.sigmoid(as_float(batch.outputs))
        if not same_but_for_trailing_ones(outputs.shape, batch.targets.shape):
            raise ShapeError(
                f"The model returns {outputs.shape} but the targets are {batch.targets.shape}. The metric "
                f"{self.name!r} needs equal shapes: drop it, or write a function that picks what to compare."
            )
        shape = outputs.shape if outputs.ndim > 1 else (*outputs.shape, 1)
        given = target_remainder(batch)
        remainder = jnp.zeros(shape) if given is None else given
        return outputs.reshape(shape), as_float(batch.targets).reshape(shape), remainder.reshape(shape)

    def _errors(self, batch: Batch) -> jax.Array:
        outputs, targets, remainder = self._values(batch)
        return outputs - targets - remainder


def _weight(values: jax.Array, batch: Batch) -> jax.Array:
    return accurate_sum(batch.weights) * math.prod(values.shape[1:-1])


def _rescaled(values: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Return values within -1 to 1, and each column's scale."""
    values = jnp.where(batch.weights.reshape(-1, *[1] * (values.ndim - 1)) > 0, values, 0)
    scale = abs(values).max(tuple(range(values.ndim - 1)))
    scale = jnp.where((scale > 0) & jnp.isfinite(scale), scale, 1)
    return values / scale, scale


class _ErrorPower(_ValueMetric):
    _power = 2

    def measure(self, batch: Batch) -> dict[str, Any]:
        errors, scale = _rescaled(self._errors(batch), batch)
        return {"sum": column_sums(abs(errors) ** self._power, batch), "scale": scale, "weight": _weight(errors, batch)}

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        return super().merge(
            totals, {"sum": batches["sum"] * batches["scale"] ** self._power, "weight": batches["weight"]}
        )

    def compute(self, totals: Totals) -> float:
        return float(totals["sum"].mean() / totals["weight"])


class MSE(_ErrorPower):
    """The mean squared error."""

    name = "mse"


class MAE(_ErrorPower):
    """The mean absolute error."""

    name, _power = "mae", 1


class RMSE(_ErrorPower):
    """The root of the mean squared error."""

    name = "rmse"

    def compute(self, totals: Totals) -> float:
        return float(np.sqrt(totals["sum"] / totals["weight"]).mean())


class MAPE(_ErrorPower):
    """The mean absolute error as a fraction of the target; undefined if a target is 0."""

    name, _power = "mape", 1

    def _errors(self, batch: Batch) -> jax.Array:
        targets = self._values(batch)[1]
        return super()._errors(batch) / jnp.where(targets == 0, jnp.nan, targets)


class PSNR(_ErrorPower):
    """The peak signal-to-noise ratio in decibels, from the whole set's mean squared error."""

    name, higher_is_better, format = "psnr", True, ".2f"

    def __init__(self, data_range: float = 1.0, *, name: str | None = None) -> None:
        self.data_range = positive_number("data_range", data_range)
        super().__init__(name=name)

    def compute(self, totals: Totals) -> float:
        return float(20 * np.log10(self.data_range) - 10 * np.log10(super().compute(totals)))


def _centred(values: jax.Array, remainder: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return rescaled deviations, their scale, and the mean in three parts. A constant deviates by exactly 0."""
    pivot, rest = (a[batch.weights.argmax()].reshape(-1, a.shape[-1])[0] for a in (values, remainder))
    shifted, scale = _rescaled((values - pivot) + (remainder - rest), batch)
    weight = _weight(values, batch)
    mean = column_sums(shifted, batch) / jnp.where(weight > 0, weight, 1)
    return shifted - mean, scale, jnp.stack([pivot, rest, mean * scale])


class _Moments(_ValueMetric):
    """Sums of products of targets (t) and outputs (o), about the first batch's means."""

    higher_is_better = True

    def measure(self, batch: Batch) -> dict[str, Any]:
        outputs, targets, remainder = self._values(batch)
        t, t_scale, t_mean = _centred(targets, remainder, batch)
        o, o_scale, o_mean = _centred(outputs, jnp.zeros_like(outputs), batch)
        errors, scale = _rescaled(self._errors(batch), batch)
        products = {"tt": t * t, "oo": o * o, "to": t * o, "ee": errors * errors}
        sums = {key: column_sums(values, batch) for key, values in products.items()}
        scales = {"t_scale": t_scale, "o_scale": o_scale, "e_scale": scale}
        return {**sums, **scales, "t_mean": t_mean, "o_mean": o_mean, "weight": _weight(t, batch)}

    def merge(self, totals: Totals | None, batches: Totals) -> Totals:
        weight = batches["weight"][:, None]
        means = {v: batches[f"{v}_mean"].sum(1) for v in "to"}
        origins = {f"{v}_origin": means[v][0] if totals is None else totals[f"{v}_origin"] for v in "to"}
        shifts = {"e": 0, **{v: means[v] - origins[f"{v}_origin"] for v in "to"}}
        sums = {v: weight * shifts[v] for v in "to"}
        for a, b in ("tt", "oo", "to", "ee"):
            within = batches[a + b] * batches[f"{a}_scale"] * batches[f"{b}_scale"]
            sums[a + b] = within + weight * shifts[a] * shifts[b]
        return super().merge(totals, {**sums, "weight": weight}) | origins

    @staticmethod
    def _comoment(totals: Totals, a: str, b: str) -> np.ndarray:
        return totals[a + b] - totals[a] * totals[b] / totals["weight"]


class R2(_Moments):
    """The share of the targets' variance that is explained; undefined if they are constant."""

    name = "r2"

    def compute(self, totals: Totals) -> float:
        variance = self._comoment(totals, "t", "t")
        return float(np.where(variance > 0, 1 - totals["ee"] / variance, np.nan).mean())


class Pearson(_Moments):
    """The correlation of outputs and targets; undefined if either is constant."""

    name = "pearson"

    def compute(self, totals: Totals) -> float:
        spread = np.sqrt(self._comoment(totals, "t", "t")) * np.sqrt(self._comoment(totals, "o", "o"))
        return float(np.where(spread > 0, self._comoment(totals, "t", "o") / spread, np.nan).mean())
