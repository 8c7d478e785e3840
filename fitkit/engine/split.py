"""A split checked against a model. Whatever is refused before step 1 is refused here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fitkit.cpu.rewrite import covers_all_convolutions
from fitkit.data.arrays import is_text
from fitkit.data.batching import Batching
from fitkit.data.dataset import Dataset
from fitkit.data.labels import check_labels, encode
from fitkit.engine.adapter import Blueprint, Weights
from fitkit.engine.fingerprint import Fingerprint
from fitkit.engine.forward import Forward, Rows, describe, metric_task
from fitkit.engine.placement import Chunked, Resident, feed_for, specs_for
from fitkit.engine.recipe import Recipe
from fitkit.engine.trace_checks import check_inputs
from fitkit.errors import DataError
from fitkit.events import SplitInfo
from fitkit.jaxprs import has_convolution
from fitkit.metrics.base import float32_remainder
from fitkit.metrics.names import check_distinct
from fitkit.metrics.whole_set import WholeSet
from fitkit.scoring import ScoreInfo

COUNTER = jax.ShapeDtypeStruct((), np.uint32)


@dataclass(frozen=True, eq=False)
class Probe:
    """What one trace of the forward pass shows. `key` changes whenever the computation does."""

    forward: Forward
    key: Any
    digest: Callable[[], str]
    has_convolution: bool
    is_rewritable: bool
    outputs: Any
    row_losses: Any
    sums: Any


class Split:
    def __init__(self, recipe: Recipe, name: str, data: Dataset, batching: Batching) -> None:
        self.recipe, self.name, self.data, self.batching = recipe, name, data, batching
        self._targets = describe(name, "targets")
        if data.y is None:
            raise DataError(f"There are no {self._targets} to compare the outputs with. Use fk.Dataset(x, y).")
        if is_text(data.y) and recipe.loss.kind == "regression":
            raise DataError(
                f"The {self._targets} are text, such as {str(data.y.flat[0])!r}, but {recipe.loss.name!r} needs "
                'numbers. Convert them; or, if they are class labels, use loss="cross_entropy".'
            )
        weights = None if data.weights is None else data.weights.astype(jax.dtypes.canonicalize_dtype(float))
        if weights is not None and not weights.max() >= np.finfo(weights.dtype).tiny:
            raise DataError(f"The {describe(name, 'weights')} are all 0. At least one row must count.")
        self.rows = Rows(
            recipe.inputs(describe(name, "inputs"), data), encode(self._targets, data.y, recipe.classes), weights
        )
        if any(metric._needs_exact_targets for metric in recipe.metrics) and not is_text(data.y):
            self.rows = self.rows._replace(remainder=float32_remainder(data.y))

    @cached_property
    def feed(self) -> Resident | Chunked:
        return feed_for(self.rows, self.batching.size)

    def probe(self, blueprint: Blueprint, *, train: bool) -> Probe:
        """Trace the module, loss and metrics on one batch, and check the targets against the outputs."""
        forward = Forward(self.recipe, blueprint, self.name, len(self.data), train)

        def run(weights: Weights, batch: Rows, seed: Any, number: Any) -> Any:
            outputs, variables = forward.outputs(weights, batch.x, seed, number)
            return outputs, variables, forward.score(outputs, batch)

        specs = (blueprint.weights, specs_for(self.rows, self.batching.size), COUNTER, COUNTER)
        traced, (outputs, _, scored) = jax.make_jaxpr(run, return_shape=True)(*specs)
        batch = traced.jaxpr.invars[len(jax.tree.leaves(blueprint.weights))]
        check_inputs(traced.jaxpr, batch, describe(self.name, "inputs"), self.rows.x)
        check_distinct([*scored.sums["terms"], *(metric.name for metric in self.recipe.metrics)])
        task = metric_task(self.recipe, outputs.shape, specs[1].y.shape)
        check_labels(self._targets, self.rows.y, task, outputs.shape, self.recipe.classes)
        fingerprint = Fingerprint(traced, will_differentiate=train)
        key = (fingerprint.key, blueprint.trees[0], train)
        return Probe(
            forward,
            key,
            fingerprint.digest,
            has_convolution(traced.jaxpr),
            covers_all_convolutions(traced.jaxpr),
            outputs,
            scored.row_losses,
            scored.sums,
        )

    def whole_set(self, outputs: np.ndarray) -> WholeSet:
        assert self.data.y is not None
        task = metric_task(self.recipe, outputs.shape, self.data.y.shape)
        return WholeSet(outputs, self.data.y, self.rows.y, self.data.weights, task, self.recipe.classes)

    def info(self, probe: Probe) -> SplitInfo:
        scores = [ScoreInfo("loss", higher_is_better=False), *map(ScoreInfo, probe.sums["terms"])]
        scores += [ScoreInfo(m.name, m.higher_is_better, m.format) for m in probe.forward.metrics]
        return SplitInfo(self.batching.rows, self.batching.steps, {score.name: score for score in scores})
