"""The training step: gradients of one batch or of a group, and the update."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fitkit.adapters.base import Weights, changed_among, same_type, with_changes
from fitkit.data.batch import Rows
from fitkit.data.batching import Batching
from fitkit.losses.sums import count_of
from fitkit.metrics.totals import pack
from fitkit.runtime.executor import Step
from fitkit.step.objective import GRAD_NORM, Forward, mean_loss
from fitkit.step.optimizers import global_norm
from fitkit.tracing.precision import LossScale


class Average(NamedTuple):
    """An exponential mean of the parameters after each update, in which the initial ones have no share."""

    params: list[Any]
    updates: Any

    def after(self, params: list[Any], decay: float) -> "Average":
        share = (1 - decay) / -jnp.expm1((self.updates + 1) * jnp.log1p(decay - 1))
        pairs = zip(self.params, params, strict=True)
        return Average([(old + share * (new - old)).astype(old.dtype) for old, new in pairs], self.updates + 1)


class State(NamedTuple):
    """What updates carry on besides the weights."""

    optimizer: Any
    scale: LossScale | None = None
    average: Average | None = None


class Carry(NamedTuple):
    weights: Weights
    state: list[Any]
    step: Any
    healthy: Any


def stacked_batches(group: Any, batch_size: int) -> list[Rows]:
    """A group's batches, those of one shape stacked. It is their rows joined, or from a stream a tuple of them."""
    if not isinstance(group, Rows):
        runs = itertools.groupby(group, lambda batch: jax.tree.map(jnp.shape, batch))
        return [jax.tree.map(lambda *arrays: jnp.stack(arrays), *run) for _, run in runs]
    cut = Batching.of(count_of(group), batch_size)
    full = jax.tree.map(lambda a: a[: cut.full * cut.size].reshape(cut.full, cut.size, *a.shape[1:]), group)
    return [full, jax.tree.map(lambda array: array[None, -cut.last :], group)] if cut.last else [full]


def _of_batch(forward: Forward, weights: Weights, batch: Rows, keys: Any, shares: Any, factor: Any) -> Any:
    """Return the objective, and what `jax.value_and_grad` makes of it. `shares` are a group's total weights."""
    batch = forward.recipe.devices.split_rows(batch)

    def objective(params: Any) -> tuple[Any, Any]:
        outputs, variables = forward.outputs(Weights(jax.tree.leaves(params), weights.variables), batch.x, *keys)
        scored = forward.score(outputs, batch)
        loss = mean_loss(scored.totals, shares or scored.weights)
        changed = changed_among(variables, weights.variables)
        return loss if factor is None else loss * factor, (loss, changed, scored.sums)

    (_, results), grads = jax.value_and_grad(objective, has_aux=True)(forward.blueprint.named_params(weights.params))
    return lambda params: objective(params)[1][0], grads, *results


def _of_group(forward: Forward, weights: Weights, stacks: list[Rows], seed: Any, step: Any, factor: Any) -> Any:
    """One batch at a time. Each head's total weight is found first, so that the gradients simply add up."""
    split_rows = forward.recipe.devices.split_rows
    firsts = list(itertools.accumulate(map(count_of, stacks), initial=0))
    numbered = [(first + jnp.arange(count_of(stack)), stack) for first, stack in zip(firsts, stacks, strict=False)]

    def prepare(part: Any, batch: Rows) -> Any:
        batch = forward.augmented(weights, split_rows(batch), seed, step, part)
        outputs = jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), forward.output_shapes(weights, batch.x))
        return (part, batch), [jnp.asarray(weight, float) for weight in forward.score(outputs, batch).weights]

    prepared, masses = zip(*(jax.lax.map(lambda pair: prepare(*pair), pairs) for pairs in numbered), strict=True)
    shares = [sum(part.sum() for part in parts) for parts in zip(*masses, strict=True)]
    changing: set[int] = set()

    def add(totals: Any, pair: Any) -> Any:
        (grads, loss, variables), (part, batch) = totals, pair
        now = Weights(weights.params, variables)
        _, more, own, changed, sums = _of_batch(forward, now, batch, (seed, step, part), shares, factor)
        changing.update(changed)
        return (jax.tree.map(jnp.add, grads, more), loss + own, with_changes(variables, changed)), sums

    zeros = jax.tree.map(jnp.zeros_like, forward.blueprint.named_params(weights.params))
    totals, sums = (zeros, jnp.zeros((), float), weights.variables), []
    for pairs in prepared:
        totals, own = jax.lax.scan(add, totals, pairs)
        sums.append(own)
    changed = {place: totals[2][place] for place in sorted(changing)}
    return None, *totals[:2], changed, jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums)


def training_step(forward: Forward, state_tree: Any, batch_size: int, rate_scales: Any) -> Step:
    """Its record has the batch's sums; or a line of them for each batch of a group, and the group's loss."""
    recipe, named = forward.recipe, forward.blueprint.named_params

    def step(carry: Carry, seed: Any, batch: Any, settings: Any) -> tuple[Carry, Any]:
        weights, scale = carry.weights, state_tree.unflatten(carry.state).scale
        factor = scale and scale.factor
        if recipe.accumulate == 1:
            batch = forward.augmented(weights, recipe.devices.split_rows(batch), seed, carry.step)
            objective, grads, loss, changed, sums = _of_batch(forward, weights, batch, (seed, carry.step), None, factor)
        else:
            stacks = recipe.devices.split_rows(stacked_batches(batch, batch_size), axis=1)
            objective, grads, loss, changed, sums = _of_group(forward, weights, stacks, seed, carry.step, factor)
        if scale:
            grads = jax.tree.map(lambda grad: (grad / factor).astype(grad.dtype), grads)
        # Looking at every gradient would slow a small model by an eighth, so only a norm that is needed anyway is
        # watched. An optimizer of the user's own may be built to cope with what is not finite.
        is_watched = recipe.optimizer.form == "named" and (recipe.optimizer.grad_clip or recipe.grad_norm)
        has_grads = jnp.isfinite(global_norm(grads)) if scale or is_watched else jnp.bool_(True)
        is_skipped = scale is not None and ~has_grads & scale.can_shrink
        is_fine = jnp.isfinite(loss) & (has_grads | is_skipped)
        if recipe.grad_norm:
            sums["terms"][GRAD_NORM] = jnp.where(is_skipped, 0, global_norm(grads)) * sums["weight"]

        def update(params: list[Any], leaves: list[Any], _: Any) -> Any:
            state = state_tree.unflatten(leaves)
            new, own = recipe.optimizer.update(
                named(params), state.optimizer, grads, settings, loss, objective, rate_scales
            )
            params = jax.tree.leaves(new)
            state = state._replace(optimizer=own, average=state.average and state.average.after(params, recipe.ema))
            pairs = zip(jax.tree.leaves(state), leaves, strict=True)
            return params, [same_type("A part of the optimizer's state", new, old) for new, old in pairs], changed

        # From the first step that is not finite on, steps already in flight change nothing.
        healthy, before = carry.healthy & is_fine, {place: weights.variables[place] for place in changed}
        applies = healthy & ~is_skipped if scale else healthy
        params, leaves, changed = jax.lax.cond(applies, update, lambda *old: old, weights.params, carry.state, before)
        if scale:
            rescaled = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), scale.after(is_skipped), scale)
            leaves = jax.tree.leaves(state_tree.unflatten(leaves)._replace(scale=rescaled))
        carry = Carry(Weights(params, with_changes(weights.variables, changed)), leaves, carry.step + healthy, healthy)
        flaw = jnp.where(is_fine | ~jnp.isfinite(loss), 0, jnp.nan)
        if recipe.accumulate == 1:
            return carry, {"sums": pack({**sums, "loss": sums["loss"] + flaw})}
        return carry, {"sums": jax.vmap(pack)(sums), "loss": loss + flaw}

    return step
