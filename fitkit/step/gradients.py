"""The gradients of an objective: on one batch, or accumulated over several microbatches."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from fitkit.adapters.base import Weights, changed_among, with_changes
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.data.batching import Batching
from fitkit.losses.sums import count_of
from fitkit.step.objective import Objective, Sums, TotalWeight
from fitkit.step.pure_model import PureModel, StepKeys

# The data of one step under accumulation: the rows of all its microbatches joined, or from a stream a tuple of them.
Microbatches: TypeAlias = Rows | tuple[Rows, ...]


class Gradients(NamedTuple):
    """The gradients of one step, with what was computed on the way.

    Attributes:
        grads: The gradient of each trained parameter, by its path. Under a loss scale they are still scaled.
        loss: The loss, with no loss scale. Under accumulation it is the reported one, in the targets' own units.
        changed: The variables that the model assigned to, such as BatchNorm's statistics, by their index.
        sums: What is reported of the batch. Under accumulation each array has a first axis for the microbatches.
        loss_fn: The loss as a function of the parameters, for a line search. It is None under accumulation.
    """

    grads: PyTree
    loss: jax.Array
    changed: dict[int, jax.Array]
    sums: Sums
    loss_fn: Callable[[PyTree], jax.Array] | None = None


class Differentiated(NamedTuple):
    """What gradients are taken of.

    Attributes:
        objective: What is minimised.
        model: The model, in training mode.
        indices: Where the parameters that get a gradient are in `Weights.params`. A phase has only some of them.
        structure: The tree of those parameters, by their paths.
    """

    objective: Objective
    model: PureModel
    indices: Sequence[int]
    structure: PyTreeDef

    def params_of(self, weights: Weights) -> PyTree:
        """Return the tree of the parameters that get a gradient."""
        return jax.tree.unflatten(self.structure, [weights.params[index] for index in self.indices])

    def with_params(self, weights: Weights, params: PyTree) -> Weights:
        """Return the weights with such a tree's parameters in their places."""
        changed = dict(zip(self.indices, jax.tree.leaves(params), strict=True))
        return weights._replace(params=with_changes(weights.params, changed))


def batch_gradients(
    target: Differentiated,
    weights: Weights,
    batch: Rows,
    keys: StepKeys,
    *,
    loss_scale: jax.Array | None = None,
    total_weights: Sequence[TotalWeight] | None = None,
) -> Gradients:
    """Differentiate the objective on one prepared batch.

    The loss is multiplied by `loss_scale` first. For a microbatch, `total_weights` are those of the whole step.
    """
    batch = target.model.devices.split_rows(batch)

    def scaled_loss(params: PyTree) -> tuple[jax.Array, tuple[jax.Array, dict[int, jax.Array], Sums]]:
        scored = target.objective(target.model, target.with_params(weights, params), batch, keys)
        loss = scored.loss(total_weights)
        scaled = loss if loss_scale is None else loss * loss_scale
        if total_weights is not None and scored.reported_sums:
            loss = scored.reported_loss(total_weights)
        return scaled, (loss, changed_among(scored.variables, weights.variables), scored.sums)

    def loss_fn(params: PyTree) -> jax.Array:
        _, (loss, _, _) = scaled_loss(params)
        return loss

    differentiate = jax.value_and_grad(scaled_loss, has_aux=True)
    (_, (loss, changed, sums)), grads = differentiate(target.params_of(weights))
    return Gradients(grads, loss, changed, sums, loss_fn)


class _Microbatch(NamedTuple):
    number: jax.Array
    rows: Rows


class _RunningTotal(NamedTuple):
    grads: PyTree
    loss: jax.Array
    variables: list[jax.Array]


def accumulated_gradients(
    target: Differentiated,
    weights: Weights,
    stacks: list[Rows],
    keys: StepKeys,
    *,
    loss_scale: jax.Array | None = None,
) -> Gradients:
    """Differentiate the objective on stacked microbatches, holding one microbatch's activations at a time.

    Every microbatch's loss is divided by the total weight of the whole step, so their gradients simply add up to
    those of one large batch.
    """
    prepared, total_weights = _prepare(target.objective, target.model, weights, stacks, keys)
    changed_indices: set[int] = set()

    def add(total: _RunningTotal, microbatch: _Microbatch) -> tuple[_RunningTotal, Sums]:
        own = batch_gradients(
            target,
            Weights(weights.params, total.variables),
            microbatch.rows,
            keys.for_microbatch(microbatch.number),
            loss_scale=loss_scale,
            total_weights=total_weights,
        )
        changed_indices.update(own.changed)
        grads = jax.tree.map(jnp.add, total.grads, own.grads)
        return _RunningTotal(grads, total.loss + own.loss, with_changes(total.variables, own.changed)), own.sums

    zeros = jax.tree.map(jnp.zeros_like, target.params_of(weights))
    total = _RunningTotal(zeros, jnp.zeros((), float), weights.variables)
    sums_by_stack = []
    for stack in prepared:
        total, sums = jax.lax.scan(add, total, stack)
        sums_by_stack.append(sums)
    changed = {index: total.variables[index] for index in sorted(changed_indices)}
    sums = jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums_by_stack)
    return Gradients(total.grads, total.loss, changed, sums)


def _prepare(
    objective: Objective, model: PureModel, weights: Weights, stacks: list[Rows], keys: StepKeys
) -> tuple[list[_Microbatch], list[TotalWeight]]:
    """Number and prepare the microbatches, and return their stacks with each loss's total weight over all of them."""
    numbered = []
    first = 0
    for stack in stacks:
        numbered.append(_Microbatch(first + jnp.arange(count_of(stack)), stack))
        first += count_of(stack)

    def prepare(microbatch: _Microbatch) -> tuple[_Microbatch, list[jax.Array]]:
        rows = model.devices.split_rows(microbatch.rows)
        own_keys = keys.for_microbatch(microbatch.number)
        rows = objective.prepare(model, weights, rows, own_keys)
        own_weights = [jnp.asarray(weight, float) for weight in objective.total_weights(model, weights, rows, own_keys)]
        return _Microbatch(microbatch.number, rows), own_weights

    prepared, weights_by_stack = zip(*(jax.lax.map(prepare, stack) for stack in numbered), strict=True)
    weights_by_loss = zip(*weights_by_stack, strict=True)
    return list(prepared), [sum(part.sum() for part in parts) for parts in weights_by_loss]


def stack_microbatches(microbatches: Microbatches, batch_size: int) -> list[Rows]:
    """Return a step's microbatches in order, with neighbours of one shape stacked along a new first axis."""
    if not isinstance(microbatches, Rows):
        runs = itertools.groupby(microbatches, lambda batch: jax.tree.map(jnp.shape, batch))
        return [jax.tree.map(lambda *arrays: jnp.stack(arrays), *run) for _, run in runs]
    batching = Batching.of(count_of(microbatches), batch_size)

    def full_batches(array: jax.Array) -> jax.Array:
        return array[: batching.full * batching.size].reshape(batching.full, batching.size, *array.shape[1:])

    stacks = [jax.tree.map(full_batches, microbatches)]
    if batching.last:
        stacks.append(jax.tree.map(lambda array: array[None, -batching.last :], microbatches))
    return stacks
