"""Replaying a step that was not finite, to find the layer where that began."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Path, Weights, dotted
from fitkit.base.text import some
from fitkit.data.batch import Rows
from fitkit.losses.sums import count_of
from fitkit.parallel.arrays import is_finite
from fitkit.step.objective import Forward, mean_loss
from fitkit.step.update import stacked_batches

# A layer's path and type, and whether its output was finite.
Called = tuple[Path, str, bool]


def _last_called(params: list[Path], calls: list[Called]) -> Path:
    """A gradient spoils those of all layers before it."""
    order = {path: number for number, (path, _, _) in enumerate(calls) if path}
    return max(params, key=lambda path: order.get(path[:-1], -1))


def first_fault(
    forward: Forward, weights: Weights, group: Any, batch_size: int, seed: Any, step: Any, after: list[Any]
) -> tuple[str | None, str]:
    """The layer's path, if it is one's fault, and the finding in words. `after` are the parameters after the step."""
    batches: list[tuple[Rows, Any]] = [(group, None)]
    if forward.recipe.accumulate > 1:
        stacks = stacked_batches(group, batch_size)
        each = (jax.tree.map(lambda array, n=n: array[n], stack) for stack in stacks for n in range(count_of(stack)))
        batches = [(batch, part) for part, batch in enumerate(each)]
    calls: list[Called] = []
    for batch, part in batches:
        batch = forward.augmented(weights, jax.tree.map(jnp.asarray, batch), seed, step, part)
        if found := _in_batch(forward, weights, batch, (seed, step, part), calls):
            return found
    if ruined := [path for path, leaf in zip(forward.blueprint.param_paths, after, strict=True) if not is_finite(leaf)]:
        layer = dotted(_last_called(ruined, calls)[:-1])
        return layer, f"Its update, or an earlier one, ruined {some([*map(dotted, ruined)])}."
    return None, "A replay of it is finite, so the cause is near the limit of the floats' range."


def _in_batch(
    forward: Forward, weights: Weights, batch: Rows, keys: Any, calls: list[Called]
) -> tuple[str | None, str] | None:
    largest = float(jnp.finfo(forward.recipe.precision).max)

    def is_sound(tree: Any) -> bool:
        arrays = (
            leaf
            for leaf in jax.tree.leaves(tree)
            if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        )
        return all(bool((abs(np.asarray(a)) <= largest).all()) for a in arrays if jnp.issubdtype(a.dtype, jnp.floating))

    calls.clear()
    model = forward.blueprint.build(weights, True, forward.keys(*keys))
    with model.watching(lambda path, kind, result: calls.append((path, kind, is_sound(result)))):
        model.call(batch.x)

    def objective(params: Any) -> Any:
        outputs, _ = forward.outputs(Weights(jax.tree.leaves(params), weights.variables), batch.x, *keys)
        return mean_loss(*forward.score(outputs, batch)[:2])

    loss, grads = jax.jit(jax.value_and_grad(objective))(forward.blueprint.named_params(weights.params))
    if not is_finite(loss):
        if not is_sound(batch.x):
            return None, "The inputs themselves are not finite, or too large for the precision."
        for path, kind, _ in (call for call in calls if not call[2]):
            where = f"layer {dotted(path)} ({kind})" if path else f"the module's own code ({kind})"
            return dotted(path), f"The first output that is not finite is that of {where}."
        return None, "The model's outputs are finite, so the loss itself made it."
    bad = [
        path
        for path, grad in zip(forward.blueprint.param_paths, jax.tree.leaves(grads), strict=True)
        if not is_finite(grad)
    ]
    if not bad:
        return None
    last = _last_called(bad, calls)
    finding = f"The loss is {loss:.4g}; going backwards, the first gradient that is not finite is that of"
    return dotted(last[:-1]), f"{finding} {dotted(last)}."
