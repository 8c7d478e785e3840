"""A split checked against a model. Data that does not fit it is refused here, before step 1."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Path, Weights, changed_among, spec_of
from fitkit.base.scores import ScoreInfo
from fitkit.base.trees import named_arrays
from fitkit.data.arrays import check_values, check_weights
from fitkit.data.batch import Rows, describe
from fitkit.data.labels import check_labels
from fitkit.feeds.base import Feed
from fitkit.feeds.choose import Source
from fitkit.feeds.resident import gather
from fitkit.losses.sums import count_of
from fitkit.metrics.names import check_distinct
from fitkit.parallel.consistency import SAME_SCRIPT, require_same_weights
from fitkit.parallel.sharding import weight_specs
from fitkit.records.events import SplitInfo
from fitkit.runtime.programs import is_eager
from fitkit.runtime.trace_checks import input_checks
from fitkit.step.objective import Forward
from fitkit.step.recipe import Recipe
from fitkit.tracing.cpu.rewrite import covers_all_convolutions
from fitkit.tracing.fingerprint import Fingerprint
from fitkit.tracing.jaxpr import has_convolution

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
    sums: Any
    check: Callable[[Rows], None]
    weights: Weights  # As shapes, with their shardings.
    momenta: dict[Any, float]  # Of the BatchNorms whose statistics move.
    constant_paths: frozenset[Path]  # Of the arrays that no step changes, such as frozen parameters.


def initialize(recipe: Recipe, x: Any, seed: int = 0, split: str = "") -> None:
    """A Linen module gets its variables from the first data that it meets."""
    if recipe.adapter.is_initialized:
        return
    rows = gather(Rows(x), np.arange(min(2, count_of(x)))).x
    with recipe.devices.tracing():
        recipe.adapter.initialize(rows, seed, describe(split, "inputs"), count_of(x))


class Split:
    def __init__(self, recipe: Recipe, source: Source, seed: int = 0) -> None:
        self.source = source
        self.name = source.name
        self.recipe = replace(recipe, vocabulary=source.encoder.vocabulary)
        if not self.recipe.devices.team.is_alone:
            source.require_same_everywhere()
        initialize(self.recipe, source.rows.x, seed, self.name)

    def probe(self, *, train: bool) -> Probe:
        """Trace the module, loss and metrics on one batch, and check the rows at hand against the outputs."""
        source, devices = self.source, self.recipe.devices
        blueprint, weights = self.recipe.adapter.split(self.recipe.trainable if train else None)
        forward = Forward(self.recipe, blueprint, self.name, len(source.example) if source.is_whole else None, train)

        moving: set[int] = set()

        def run(weights: Weights, batch: Rows, seed: Any, number: Any) -> Any:
            batch = forward.augmented(weights, batch, seed, number)
            outputs, variables = forward.outputs(weights, batch.x, seed, number)
            moving.update(changed_among(variables, weights.variables))
            return outputs, variables, forward.score(outputs, batch)

        batch, example = source.one_batch, source.rows.x
        if is_eager():  # A debugger is to meet real values only.
            rows = gather(source.rows, np.arange(count_of(batch)) % count_of(example))
            results = run(weights, jax.tree.map(jax.device_put, rows), np.uint32(0), np.uint32(0))
            traced, (outputs, _, scored) = jax.make_jaxpr(lambda: 0)(), jax.tree.map(spec_of, results)
        else:
            with devices.tracing():
                shaped = jax.make_jaxpr(run, return_shape=True)
                traced, (outputs, _, scored) = shaped(blueprint.weights, batch, COUNTER, COUNTER)
        inputs = traced.jaxpr.invars[len(jax.tree.leaves(blueprint.weights)) :]
        check_ids = input_checks(traced.jaxpr, inputs, describe(self.name, "inputs"), example)
        check_distinct([*_loss_names(scored.sums), *(metric.name for metric in self.recipe.metrics)])

        def check(rows: Rows) -> None:
            if not source.is_whole:  # A Dataset has checked its own.
                for name, array in named_arrays(rows.x, rows.y).items():
                    check_values(
                        name, array, allow_nan=source.allow_nan, columns=self.recipe.vocabulary.columns.get(name)
                    )
                check_weights(rows.weights)
            check_ids(rows.x)
            for head in self.recipe.heads:
                output, y = head.output(outputs), head.target(rows.y)
                if y is not None and (task := head.task(output, head.target(batch.y))) != "regression":
                    is_soft = head.target(batch.y).shape == output.shape
                    classes = self.recipe.vocabulary.classes.get(head.target_name(rows.y))
                    what = describe(self.name, "targets") + ("" if head.key is None else f" for {head.key!r}")
                    check_labels(what, y, task, output.shape[-1], is_soft, classes, head.ignore_index)

        check(source.rows)
        fingerprint = Fingerprint(traced, will_differentiate=train)
        key = (fingerprint.key, blueprint.param_structure, train, self.recipe.accumulate if train else 1)
        owners = {blueprint.variable_paths[place][:-1] for place in moving}
        momenta = {path: momentum for path, momentum in forward.momenta.items() if path in owners}
        convolutions = has_convolution(traced.jaxpr), covers_all_convolutions(traced.jaxpr)
        specs = weight_specs(devices, blueprint, weights)
        forward = replace(forward, stored=specs)  # Only now, so that the digest is the same on any devices.
        if not devices.team.is_alone:
            require_same_weights(devices.team, self.recipe.adapter.named_weights)
            facts = {"the trace": fingerprint.digest(), "shardings": [s.sharding.spec for s in jax.tree.leaves(specs)]}
            devices.team.require_same("what the model, loss and metrics compute", facts, SAME_SCRIPT, ValueError)
        constants = frozenset(path for place, path in enumerate(blueprint.variable_paths) if place not in moving)
        return Probe(
            forward, key, fingerprint.digest, *convolutions, outputs, scored.sums, check, specs, momenta, constants
        )

    def open(self, probe: Probe, epoch: int = 1, done: int = 0) -> Feed:
        return self.source.open(epoch, done, probe.check)

    def info(self, probe: Probe) -> SplitInfo:
        lower_is_better = ["loss", *probe.sums.get("heads", ())]
        scores = [
            ScoreInfo(name, False if name in lower_is_better else None) for name in ["loss", *_loss_names(probe.sums)]
        ]
        scores += [ScoreInfo(m.name, m.higher_is_better, m.format) for m in probe.forward.metrics]
        return SplitInfo(self.source.row_count, self.source.steps, {score.name: score for score in scores})


def _loss_names(sums: dict[str, Any]) -> list[str]:
    return [*sums.get("heads", ()), *sums["terms"]]
