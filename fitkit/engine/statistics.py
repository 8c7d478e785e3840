"""BatchNorm's running statistics: whether a fit is long enough for them, and computing them anew."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from fitkit.engine.adapter import Weights, take_apart, write_back
from fitkit.engine.fusing import FusedStep
from fitkit.engine.recipe import Rows
from fitkit.engine.selecting import Path, dotted
from fitkit.engine.split import COUNTER, Probe, Split
from fitkit.errors import warn

_MOST_INITIAL_SHARE = 0.05


def warn_if_too_short(module: Any, momenta: dict[Path, float], batches: int) -> None:
    """Statistics that have moved before, as a pretrained model's, are no concern."""
    statistics = dict(nnx.to_flat_state(nnx.state(module, nnx.BatchStat)))
    fresh = {path: m for path, m in momenta.items() if not np.asarray(statistics[*path, "mean"][...]).any()}
    for path, momentum in sorted(fresh.items(), key=lambda item: -item[1])[:1]:
        if momentum**batches > _MOST_INITIAL_SHARE:
            warn(
                f"The BatchNorm {dotted(path)} has momentum {momentum:g}, so after this fit's {batches} batches its "
                f"statistics will still hold {momentum**batches:.0%} of their initial values, and evaluation may be "
                f"far off. Add callbacks=[fk.RecalibrateBatchNorm()], or use momentum={0.01 ** (1 / batches):.2f}."
            )


class Recalibrator:
    """Sets each training BatchNorm's mean and variance to those of all the rows that it sees in one pass."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._blueprint: Any = None

    def _compile(self, probe: Probe) -> None:
        forward = replace(probe.forward, measures_statistics=True)
        paths = self._blueprint.variable_paths
        self._places = [(paths.index((*path, "mean")), paths.index((*path, "var"))) for path in probe.momenta]

        def step(number: Any, weights: Weights, batch: Rows, _: Any) -> Any:
            variables = forward.outputs(weights, batch.x, np.uint32(0), number)[1]
            return number + 1, [(variables[mean], variables[variance]) for mean, variance in self._places]

        size = 8 * sum(self._blueprint.weights.variables[mean].size for mean, _ in self._places)
        specs = (COUNTER, self._blueprint.weights, jax.ShapeDtypeStruct((1,), np.float32))
        self._probe, self._step = probe, FusedStep(step, "recalibrate", self._split, probe, specs, size)

    def __call__(self, most_batches: int) -> None:
        recipe = self._split.recipe
        blueprint, weights = take_apart(recipe.module, recipe.trainable)
        if blueprint != self._blueprint:
            self._blueprint = blueprint
            self._compile(self._split.probe(blueprint, train=True))
        number, records = np.uint32(0), []
        counts: list[int] = []
        with closing(self._split.source), closing(self._split.open(self._probe)) as feed:
            while len(counts) < most_batches and ((layout := feed.upcoming()) or not feed.is_over):
                if layout and self._step.is_ready(layout):
                    block = feed.take(most_batches - len(counts), self._step.capacity(layout))
                    number, call = self._step.dispatch(number, weights, block, np.zeros((len(block), 1), np.float32))
                    counts += [layout.rows] * len(block)
                    records.append(call.read())
        variables = list(weights.variables)
        joined = jax.tree.map(lambda *parts: np.concatenate(parts).astype(float), *records)
        for places, (means, variances) in zip(self._places, joined, strict=True):
            mean = np.average(means, 0, counts)
            for place, value in zip(
                places, (mean, np.average(variances + (means - mean) ** 2, 0, counts)), strict=True
            ):
                variables[place] = jax.device_put(value.astype(variables[place].dtype))
        write_back(recipe.module, blueprint, Weights(weights.params, variables))
