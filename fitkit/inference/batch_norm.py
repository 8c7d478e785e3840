"""BatchNorm's running statistics: whether a fit is long enough for them, and computing them anew.

In training, a BatchNorm keeps moving averages of its inputs' mean and variance, and evaluation normalizes with those.
Each batch keeps the share `momentum` of the old average, so after n batches `momentum**n` of the initial value remains.
"""

from dataclasses import replace
from typing import TypeAlias

import jax
import numpy as np

from fitkit.adapters.base import Blueprint, Leaf, ModelAdapter, Path, Weights, dotted
from fitkit.data.batch import Rows
from fitkit.errors import warn
from fitkit.parallel.arrays import put, sharding_of
from fitkit.runtime.fused_step import Call
from fitkit.runtime.preflight import BoundSplit
from fitkit.runtime.reading_pass import ReadingPass
from fitkit.step.pure_model import StepKeys

# A fit that leaves more than this share of the initial values gets a warning.
_MAX_INITIAL_SHARE = 0.05
# The warning suggests the momentum that would leave this share.
_SUGGESTED_INITIAL_SHARE = 0.01

# The mean and the variance of each BatchNorm.
_Statistics: TypeAlias = list[tuple[Leaf, Leaf]]


def warn_if_too_short(adapter: ModelAdapter, momenta: dict[Path, float], batches: int) -> None:
    """Warn if a fit is too short for the slowest BatchNorm's running statistics to forget their initial values.

    Statistics that have been updated before, such as a pretrained model's, give no warning.

    Args:
        adapter: Holds the model.
        momenta: The momentum of each BatchNorm that the fit updates, by its path in the model.
        batches: The number of batches in the whole fit.
    """
    never_updated = adapter.with_fresh_statistics(momenta)
    if not never_updated:
        return
    slowest = max(never_updated, key=lambda path: momenta[path])
    momentum = momenta[slowest]
    initial_share = momentum**batches
    if initial_share > _MAX_INITIAL_SHARE:
        suggested_momentum = _SUGGESTED_INITIAL_SHARE ** (1 / batches)
        warn(
            f"The BatchNorm {dotted(slowest)} has momentum {momentum:g}, so after this fit's {batches} batches its "
            f"statistics will still hold {initial_share:.0%} of their initial values, and evaluation may be "
            f"far off. Add callbacks=[fk.RecalibrateBatchNorm()], or use momentum={suggested_momentum:.2f}."
        )


class Recalibrator:
    """Replaces the running statistics of each BatchNorm that training updates with those of one pass over the data.

    Calling it runs the pass. The first call compiles, and so does any call after the model's structure has changed.

    Args:
        split: The training data, bound to the model.
    """

    def __init__(self, split: BoundSplit) -> None:
        self._split = split
        self._compiled_blueprint: Blueprint | None = None

    def __call__(self, max_batches: int) -> None:
        """Measure the statistics on at most `max_batches` batches, and write them into the model."""
        parts = self._split.parts
        blueprint, weights = parts.adapter.split(parts.update.trainable)
        if blueprint != self._compiled_blueprint:
            self._compile()
        statistics, batch_sizes = self._measure_batches(weights, max_batches)

        variables = list(weights.variables)
        for (path, indices), (means, variances) in zip(self._variable_indices.items(), statistics, strict=True):
            factor = blueprint.statistics_factor(path, weights.variables)
            for index, pooled in zip(indices, _pool_batches(means, variances, batch_sizes), strict=True):
                variables[index] = _put_like(factor * pooled, variables[index])
        parts.adapter.write_back(blueprint, Weights(weights.params, variables))

    def _compile(self) -> None:
        """Start compiling the pass that returns each batch's statistics."""
        preflight = self._split.preflight(train=True)
        measuring_model = replace(preflight.model, measures_statistics=True)
        blueprint = preflight.model.blueprint
        self._compiled_blueprint = blueprint
        self._variable_indices = {path: blueprint.statistics_indices(path) for path in preflight.momenta}

        def measure_batch(weights: Weights, batch: Rows, keys: StepKeys) -> _Statistics:
            return self._statistics_among(preflight.objective.variables_after(measuring_model, weights, batch, keys))

        statistics_specs = self._statistics_among(preflight.weights.variables)
        self._pass = ReadingPass(self._split, preflight, measure_batch, key="recalibrate", recorded=statistics_specs)

    def _statistics_among(self, variables: list[Leaf]) -> _Statistics:
        """Pick each BatchNorm's mean and variance out of the model's flat list of variables."""
        return [(variables[mean], variables[variance]) for mean, variance in self._variable_indices.values()]

    def _measure_batches(self, weights: Weights, max_batches: int) -> tuple[_Statistics, list[int]]:
        """Run the pass. Return the statistics, whose first axis is over the batches, and the size of each batch."""
        batch_sizes: list[int] = []
        statistics_by_call: list[_Statistics] = []

        def collect(call: Call, statistics: _Statistics) -> None:
            batch_count = len(call)  # One call of the compiled program runs several batches of the same size.
            batch_sizes.extend([call.batch_size] * batch_count)
            statistics_by_call.append(statistics)

        self._pass.run(weights, collect, most=max_batches)
        all_statistics = jax.tree.map(lambda *arrays: np.concatenate(arrays).astype(float), *statistics_by_call)
        return all_statistics, batch_sizes


def _pool_batches(means: np.ndarray, variances: np.ndarray, batch_sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of all rows together, given those of each batch."""
    mean = np.average(means, axis=0, weights=batch_sizes)
    # By the law of total variance, the spread between the batches adds to the spread within them.
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=batch_sizes)
    return mean, variance


def _put_like(values: np.ndarray, replaced: Leaf) -> Leaf:
    """Return `values` with the dtype and on the devices of the array that they replace."""
    return put(values.astype(replaced.dtype), sharding_of(replaced))
