"""The objective: what a step minimises, and what an evaluation reports.

Training, evaluation, the checks before step 1 and the replay of a failed step all score a batch through this one
interface. `fitkit.step.supervised.Supervised` implements it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from fitkit.adapters.base import Weights
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.step.pure_model import PureModel, StepKeys

# What a loss's sum is divided by: the number of rows, or the sum of the weights of rows or tokens.
TotalWeight: TypeAlias = int | jax.Array
# A batch's sums, which `fitkit.metrics.totals` adds up over a pass: "loss", "weight", "terms", "metrics", and for a
# model with several losses "heads".
Sums: TypeAlias = dict[str, Any]


class Scored(NamedTuple):
    """The result of running the model on one batch and scoring it.

    Each loss is given as a sum and a total weight, and not as a mean, so that batches can be combined exactly.

    Attributes:
        outputs: What the model returned.
        variables: The model's arrays other than the trained parameters, as the call left them.
        loss_sums: For each loss, its sum over the batch, multiplied by its factor from `loss_weights`.
        total_weights: For each loss, what that sum is divided by.
        sums: What is reported of the batch.
    """

    outputs: PyTree
    variables: list[jax.Array]
    loss_sums: list[jax.Array]
    total_weights: list[TotalWeight]
    sums: Sums

    def loss(self, total_weights: Sequence[TotalWeight] | None = None) -> jax.Array:
        """Return the loss to minimise. Given the total weights of several batches, return this one's share of it."""
        return mean_loss(self.loss_sums, total_weights or self.total_weights)


class Objective(Protocol):
    """Runs a model on one batch and scores it, inside a JAX trace."""

    def prepare(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Rows:
        """Return the batch as it is to be scored, for example augmented. No gradient is taken through this."""
        ...

    def __call__(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Scored:
        """Run the model on a prepared batch, and score it."""
        ...

    def total_weights(self, model: PureModel, weights: Weights, batch: Rows) -> list[TotalWeight]:
        """Return a prepared batch's `Scored.total_weights` without running the model. Accumulation needs them first."""
        ...


def mean_loss(loss_sums: Sequence[jax.Array], total_weights: Sequence[TotalWeight]) -> jax.Array:
    """Divide each loss's sum by its total weight, and add the means up. A loss with no weight counts as 0."""
    means = [total / _nonzero(weight) for total, weight in zip(loss_sums, total_weights, strict=True)]
    return sum(means[1:], means[0])


def _nonzero(weight: TotalWeight) -> TotalWeight:
    return weight if isinstance(weight, int) else jnp.where(weight > 0, weight, 1)
