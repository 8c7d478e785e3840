"""BatchNorm's running statistics: whether a fit is long enough for them, and computing them anew."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import ModelAdapter, Path, Weights, dotted
from fitkit.data.batch import Rows
from fitkit.errors import warn
from fitkit.parallel.arrays import put, sharding_of
from fitkit.runtime.fused_step import Call
from fitkit.runtime.preflight import BoundSplit
from fitkit.runtime.reading_pass import ReadingPass
from fitkit.step.pure_model import StepKeys

_MOST_INITIAL_SHARE = 0.05


def warn_if_too_short(adapter: ModelAdapter, momenta: dict[Path, float], batches: int) -> None:
    """Statistics that have moved before, as a pretrained model's, are no concern."""
    fresh = {path: momenta[path] for path in adapter.with_fresh_statistics(momenta)}
    for path, momentum in sorted(fresh.items(), key=lambda item: -item[1])[:1]:
        if momentum**batches > _MOST_INITIAL_SHARE:
            warn(
                f"The BatchNorm {dotted(path)} has momentum {momentum:g}, so after this fit's {batches} batches its "
                f"statistics will still hold {momentum**batches:.0%} of their initial values, and evaluation may be "
                f"far off. Add callbacks=[fk.RecalibrateBatchNorm()], or use momentum={0.01 ** (1 / batches):.2f}."
            )


class Recalibrator:
    """Sets each training BatchNorm's mean and variance to those of all the rows that it sees in one pass."""

    def __init__(self, split: BoundSplit) -> None:
        self._split = split
        self._blueprint: Any = None

    def _compile(self) -> None:
        preflight = self._split.preflight(train=True)
        forward, self._blueprint = replace(preflight.model, measures_statistics=True), preflight.model.blueprint
        self._places = [self._blueprint.statistics_indices(path) for path in preflight.momenta]

        def statistics(variables: list[Any]) -> Any:
            return [(variables[mean], variables[variance]) for mean, variance in self._places]

        def compute(weights: Weights, batch: Rows, number: Any) -> Any:
            return statistics(forward(weights, batch.x, StepKeys(step=number))[1])

        self._pass = ReadingPass(
            self._split, preflight, compute, "recalibrate", statistics(preflight.weights.variables)
        )

    def __call__(self, most_batches: int) -> None:
        parts = self._split.parts
        blueprint, weights = parts.adapter.split(parts.update.trainable)
        if blueprint != self._blueprint:
            self._compile()
        counts: list[int] = []
        records = []

        def deliver(call: Call, record: Any) -> None:
            counts.extend([call.batch_size] * len(call))
            records.append(record)

        self._pass.run(weights, deliver, most=most_batches)
        variables = list(weights.variables)
        joined = jax.tree.map(lambda *parts: np.concatenate(parts).astype(float), *records)
        for places, (means, variances) in zip(self._places, joined, strict=True):
            mean = np.average(means, 0, counts)
            variance = np.average(variances + (means - mean) ** 2, 0, counts)
            for place, value in zip(places, (mean, variance), strict=True):
                variables[place] = put(value.astype(variables[place].dtype), sharding_of(variables[place]))
        parts.adapter.write_back(blueprint, Weights(weights.params, variables))
