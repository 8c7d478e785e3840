"""The traced forward pass: module, loss and metrics on one batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fitkit.engine import modes
from fitkit.engine.adapter import Blueprint, Weights
from fitkit.engine.diagnosis import explain
from fitkit.engine.recipe import Recipe
from fitkit.engine.tally import measure_all
from fitkit.errors import DataError, ShapeError
from fitkit.metrics.base import Batch, Metric
from fitkit.rowwise import accurate_sum, weighted_sum
from fitkit.scoring import TRAIN, VALID
from fitkit.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task


class Rows(NamedTuple):
    """A batch or a whole split: on the host, on the device, or as shapes."""

    x: Any
    y: Any = None
    weights: Any = None
    remainder: Any = None  # What float32 lost of y, for metrics of values with a large offset.


class Scored(NamedTuple):
    loss: Any
    row_losses: Any
    sums: dict[str, Any]


def describe(split: str, part: str) -> str:
    """Name a split's inputs or targets for a message."""
    return {TRAIN: f"training {part}", VALID: f"validation {part}", "": part}.get(split, f"{part} of {split!r}")


def metric_task(recipe: Recipe, outputs: Shape, targets: Shape) -> Task:
    """How the metrics read the outputs. Under a user's own loss, the shapes decide."""
    if recipe.loss.kind != "custom" or not any(metric._needs_classes for metric in recipe.metrics):
        return recipe.loss.task(outputs)
    if len(outputs) > 1 and outputs[-1] > 1 and same_but_for_trailing_ones(outputs[:-1], targets):
        return "multiclass"
    if len(outputs) > 1 and outputs[-1] > 1 and outputs == targets:
        raise ShapeError(
            f"Outputs and targets are both {outputs}, so under a loss of your own a class metric cannot tell "
            "one-hot classes from several labels a row. Use class numbers as targets, a named loss, or a "
            "metric function of your own."
        )
    if not same_but_for_trailing_ones(outputs, targets):
        raise ShapeError(
            f"The model returns {outputs} but the targets are {targets}. A class metric needs one logit per "
            "class and class numbers as targets, or one logit and 0 or 1."
        )
    return yes_or_no_task(outputs)


@dataclass(frozen=True, eq=False)
class Forward:
    """`split` and `rows` only serve messages."""

    recipe: Recipe
    blueprint: Blueprint
    split: str
    rows: int
    train: bool = False
    method: str | None = None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.recipe.metrics_for(train=self.train)

    def outputs(self, weights: Weights, x: jax.Array, seed: Any, number: Any) -> tuple[Any, list[Any]]:
        """Return the outputs and the new variables. Random keys depend on (seed, number) alone."""
        step_key: list[jax.Array] = []

        def key_of(stream: int) -> jax.Array:
            if not step_key:
                step_key.append(jax.random.fold_in(jax.random.key(seed), number))
            return jax.random.fold_in(step_key[0], stream)

        module = self.blueprint.build(weights, self.train, key_of)
        what = describe(self.split, "inputs")
        try:
            outputs = modes.call(module, x, self.train, lambda: key_of(0), self.method)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            if better := explain(error, module, what, (self.rows, *x.shape[1:]), x.dtype):
                raise better from error
            raise
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if getattr(leaf, "shape", ())[:1] != x.shape[:1]:
                raise ShapeError(
                    f"For a batch of {what} of shape {x.shape} the model returns {getattr(leaf, 'shape', leaf)}, "
                    f"but it must return one entry for each of the {len(x)} rows. Look for a reshape, squeeze or "
                    "mean that takes in the first axis, or for a missing channel axis (x[..., None])."
                )
        return outputs, self.blueprint.variables_of(module) if self.train else weights.variables

    def score(self, outputs: Any, batch: Rows) -> Scored:
        loss, count = self.recipe.loss, len(batch.x)
        if not hasattr(outputs, "shape"):
            raise ShapeError(f"The model returns a {type(outputs).__name__}, but the loss needs one array.")
        loss.check_shapes(describe(self.split, "targets"), outputs.shape, batch.y.shape)
        row_losses, terms = loss.rows(outputs, batch.y)
        total = weighted_sum(f"The loss {loss.name}", row_losses, batch.weights, count)
        weight = count if batch.weights is None else accurate_sum(batch.weights)
        mean = total / (count if batch.weights is None else jnp.where(weight > 0, weight, 1))
        task = metric_task(self.recipe, outputs.shape, batch.y.shape)
        seen = Batch(jax.lax.stop_gradient(outputs), batch.y, task, batch.weights, batch.remainder)
        for metric in self.metrics:
            if task not in metric._tasks:
                raise DataError(
                    f"The metric {metric.name!r} is for {' or '.join(metric._tasks)} tasks, but outputs of shape "
                    f"{outputs.shape} under the loss {loss.name!r} make a {task} one. Drop the metric, or "
                    "change the loss."
                )
        sums = {
            "loss": total,
            "weight": weight,
            "terms": {k: weighted_sum(f"The term {k!r}", term, batch.weights, count) for k, term in terms.items()},
            "metrics": measure_all(self.metrics, self.split, seen),
        }
        return Scored(mean, row_losses, sums)
