"""The traced forward pass: module, loss and metrics on one batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Blueprint, Weights, changed_among, with_changes
from fitkit.data.batch import Rows, describe
from fitkit.errors import DataError, NoTargets, ShapeError
from fitkit.losses.base import RowLosses
from fitkit.losses.sums import accurate_sum, count_of, weighted_sum
from fitkit.metrics.base import Batch, Metric, by_position, traits_of
from fitkit.metrics.totals import for_each_metric
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.runtime.programs import is_eager
from fitkit.step import augment as augmenting
from fitkit.step.recipe import Recipe
from fitkit.step.supervised import Head, prefixed
from fitkit.tracing.precision import with_products_in

GRAD_NORM = "grad_norm"
_AUGMENT_STREAM, _GROUP_STREAM = 2**31 - 1, 2**31 - 2


class Scored(NamedTuple):
    """`totals` and `weights` have an entry for each head with a loss; the totals include the head's own weight."""

    totals: list[Any]
    weights: list[Any]
    sums: dict[str, Any]


def mean_loss(totals: list[Any], weights: list[Any]) -> Any:
    means = [t / (w if isinstance(w, int) else jnp.where(w > 0, w, 1)) for t, w in zip(totals, weights, strict=True)]
    return sum(means[1:], means[0])


@dataclass(frozen=True, eq=False)
class Forward:
    """`split` and `rows` only serve messages. `stored` has the weights' shapes with their shardings."""

    recipe: Recipe
    blueprint: Blueprint
    split: str
    rows: int | None
    train: bool = False
    method: str | None = None
    measures_statistics: bool = False
    stored: Weights | None = None
    momenta: dict[Any, float] = field(default_factory=dict)  # Of the BatchNorms, as the last call found them.

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.recipe.metrics_for(train=self.train)

    @staticmethod
    def keys(seed: Any, number: Any, part: Any = None) -> Callable[[int], jax.Array]:
        """Each random stream's key. It depends on the seed, the step's number and the batch's place in its group."""

        @functools.cache
        def step_key() -> jax.Array:
            key = jax.random.fold_in(jax.random.key(seed), number)
            return key if part is None else jax.random.fold_in(jax.random.fold_in(key, _GROUP_STREAM), part)

        return lambda stream: jax.random.fold_in(step_key(), stream)

    def output_shapes(self, weights: Weights, x: Any) -> Any:
        def run(weights: Weights, x: Any) -> Any:
            return self.outputs(weights, x, np.uint32(0), np.uint32(0))[0]

        return run(weights, x) if is_eager() else jax.eval_shape(run, weights, x)

    def augmented(self, weights: Weights, batch: Rows, *keys: Any) -> Rows:
        if not (self.train and self.recipe.augment):
            return batch
        key = self.keys(*keys)(_AUGMENT_STREAM)
        return augmenting.augmented(
            self.recipe, batch, key, functools.cache(lambda: self.output_shapes(weights, batch.x))
        )

    def outputs(self, weights: Weights, x: Any, *keys: Any) -> tuple[Any, list[Any]]:
        """Return the outputs and the new variables. `keys` are the arguments of the method of that name."""

        def run(x: Any) -> Any:
            def changes() -> Any:
                used = jax.tree.map(self.recipe.devices.gathered, weights, self.stored) if self.stored else weights
                outputs, variables = self._call(used, x, self.keys(*keys))
                return outputs, changed_among(variables, used.variables)

            return changes() if is_eager() else with_products_in(self.recipe.precision, changes)

        if self.recipe.tta:
            key = self.keys(*keys)(_AUGMENT_STREAM)
            return augmenting.averaged(self.recipe, lambda x: run(x)[0], x, key), weights.variables
        outputs, changed = run(x)
        return outputs, with_changes(weights.variables, changed)

    def _call(self, weights: Weights, x: Any, key_of: Callable[[int], jax.Array]) -> tuple[Any, list[Any]]:
        model = self.blueprint.build(weights, self.train, key_of)
        if self.measures_statistics:
            model.measure_batch_statistics()
        what, count = describe(self.split, "inputs"), count_of(x)
        try:
            outputs = model.call(x, self.method)
        except Exception as error:
            if better := model.explain(error, what, x, self.rows or count):
                raise better from error
            raise
        self.momenta.update(model.batch_norm_momenta() if self.train else {})
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if getattr(leaf, "shape", ())[:1] != (count,):
                raise ShapeError(
                    f"For a batch of {what} of shape {jax.tree.map(jnp.shape, x)} the model returns "
                    f"{getattr(leaf, 'shape', leaf)}, but it must return one entry for each of the {count} rows. Look "
                    "for a reshape, squeeze or mean that takes in the first axis, or for a missing channel axis "
                    "(x[..., None])."
                )
        return outputs, model.variables() if self.train else weights.variables

    def losses(self, head: Head, outputs: Any, y: Any) -> RowLosses:
        assert head.loss is not None
        try:
            return head.loss.row_losses(
                head.output(outputs), head.target(y), self.recipe.vocabulary.classes.get(head.target_name(y))
            )
        except Exception as error:
            if y is None:
                raise NoTargets(
                    f"There are no {describe(self.split, 'targets')}, so the loss {head.loss.name} got None, and "
                    f"failed: {error}. Use fk.Dataset(x, y)."
                ) from error
            raise

    def score(self, outputs: Any, batch: Rows) -> Scored:
        count, totals, weights = count_of(batch.x), [], []
        sums: dict[str, Any] = {"terms": {}}
        for head in self.recipe.heads:
            head.check(describe(self.split, "targets"), head.output(outputs), head.target(batch.y))
            if head.loss is None:
                continue
            losses, masses, terms = self.losses(head, outputs, batch.y)
            masses = batch.weights if masses is None else masses if batch.weights is None else masses * batch.weights
            total = weighted_sum(f"The loss {head.loss.name}", losses, masses, count)
            totals.append(total if head.weight == 1 else head.weight * total)
            weights.append(count if masses is None else accurate_sum(masses))
            for name, term in terms.items():
                sums["terms"][prefixed(head.key, name)] = weighted_sum(f"The term {name!r}", term, batch.weights, count)
            if head.key is not None:
                own = {"total": total, "share": totals[-1], "weight": weights[-1]}
                sums.setdefault("heads", {})[prefixed(head.key, "loss")] = own
        if self.train and self.recipe.grad_norm:
            sums["terms"][GRAD_NORM] = jnp.zeros(())  # The step fills it in.
        if "heads" in sums:
            sums["weight"] = count if batch.weights is None else accurate_sum(batch.weights)
            sums["loss"] = mean_loss(totals, weights) * sums["weight"]
        else:
            sums |= {"loss": totals[0], "weight": weights[0]}
        return Scored(totals, weights, sums | {"metrics": self._measure(jax.lax.stop_gradient(outputs), batch)})

    def _measure(self, outputs: Any, batch: Rows) -> dict[str, Any]:
        heads = {metric.name: head for head in self.recipe.heads for metric in head.metrics}

        def measure(metric: Metric) -> dict[str, Any]:
            head = heads[metric.name]
            output, target = head.output(outputs), head.target(batch.y)
            if (task := head.task(output, target)) not in traits_of(metric).tasks:
                raise DataError(
                    f"The metric {metric.name!r} is for {' or '.join(traits_of(metric).tasks)} tasks, but outputs of shape "
                    f"{output.shape} under the loss {str(head.loss)!r} make a {task} one. Drop the metric, or "
                    "change the loss."
                )
            seen = Batch(output, target, task, batch.weights, (batch.remainder or {}).get(head.target_name(batch.y)))
            if head.ignore_index is not None and not isinstance(metric, WholeSetMetric):
                seen = by_position(seen, head.ignore_index)
            if not isinstance(sums := metric.measure(seen), dict):
                raise TypeError(f"measure returned a {type(sums).__name__}, but it must return a dict of arrays")
            return {key: jnp.asarray(value, float) for key, value in sums.items()}

        return for_each_metric(self.metrics, self.split, measure, passing=DataError)
