"""The traced forward pass: module, loss and metrics on one batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fitkit.engine import modes
from fitkit.engine.adapter import Blueprint, Weights
from fitkit.engine.diagnosis import explain
from fitkit.engine.heads import Head, prefixed
from fitkit.engine.recipe import Recipe, Rows, describe
from fitkit.engine.tally import for_each_metric
from fitkit.errors import DataError, NoTargets, ShapeError
from fitkit.losses.base import RowLosses
from fitkit.metrics.base import Batch, Metric
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.rowwise import accurate_sum, weighted_sum


class Scored(NamedTuple):
    """`totals` and `weights` have an entry for each head with a loss; the totals include the head's own weight."""

    totals: list[Any]
    weights: list[Any]
    sums: dict[str, Any]


def mean_loss(totals: list[Any], weights: list[Any]) -> Any:
    means = [t / (w if isinstance(w, int) else jnp.where(w > 0, w, 1)) for t, w in zip(totals, weights, strict=True)]
    return sum(means[1:], means[0])


def count_of(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


@dataclass(frozen=True, eq=False)
class Forward:
    """`split` and `rows` only serve messages."""

    recipe: Recipe
    blueprint: Blueprint
    split: str
    rows: int | None
    train: bool = False
    method: str | None = None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.recipe.metrics_for(train=self.train)

    def outputs(self, weights: Weights, x: Any, seed: Any, number: Any) -> tuple[Any, list[Any]]:
        """Return the outputs and the new variables. Random keys depend on (seed, number) alone."""
        step_key: list[jax.Array] = []

        def key_of(stream: int) -> jax.Array:
            if not step_key:
                step_key.append(jax.random.fold_in(jax.random.key(seed), number))
            return jax.random.fold_in(step_key[0], stream)

        module = self.blueprint.build(weights, self.train, key_of)
        what, count = describe(self.split, "inputs"), count_of(x)
        try:
            outputs = modes.call(module, x, self.train, lambda: key_of(0), self.method, self.recipe.forward)
        except Exception as error:
            if better := explain(error, module, what, x, self.rows or count):
                raise better from error
            raise
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if getattr(leaf, "shape", ())[:1] != (count,):
                raise ShapeError(
                    f"For a batch of {what} of shape {jax.tree.map(jnp.shape, x)} the model returns "
                    f"{getattr(leaf, 'shape', leaf)}, but it must return one entry for each of the {count} rows. Look "
                    "for a reshape, squeeze or mean that takes in the first axis, or for a missing channel axis "
                    "(x[..., None])."
                )
        return outputs, self.blueprint.variables_of(module) if self.train else weights.variables

    def losses(self, head: Head, outputs: Any, y: Any) -> RowLosses:
        assert head.loss is not None
        try:
            return head.loss._rows(head.output(outputs), head.target(y), self.recipe.classes.get(head.target_name(y)))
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
            if (task := head.task(output, target)) not in metric._tasks:
                raise DataError(
                    f"The metric {metric.name!r} is for {' or '.join(metric._tasks)} tasks, but outputs of shape "
                    f"{output.shape} under the loss {str(head.loss)!r} make a {task} one. Drop the metric, or "
                    "change the loss."
                )
            seen = Batch(output, target, task, batch.weights, (batch.remainder or {}).get(head.target_name(batch.y)))
            if head.ignore_index is not None and not isinstance(metric, WholeSetMetric):
                seen = seen._by_position(head.ignore_index)
            if not isinstance(sums := metric.measure(seen), dict):
                raise TypeError(f"measure returned a {type(sums).__name__}, but it must return a dict of arrays")
            return {key: jnp.asarray(value, float) for key, value in sums.items()}

        return for_each_metric(self.metrics, self.split, measure, passing=DataError)
