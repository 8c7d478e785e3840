"""Applying augmentations: to training batches, and to predictions that are averaged."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fitkit.data.batch import Rows
from fitkit.errors import DataError, ShapeError
from fitkit.losses.sums import count_of
from fitkit.step.recipe import Recipe
from fitkit.step.supervised import Head


def resolve_augment(augment: Any) -> tuple[Callable[..., Any], ...]:
    steps = () if augment is None else tuple(augment) if isinstance(augment, Iterable) else (augment,)
    for step in steps:
        if not callable(step) or (getattr(step, "__module__", "") == "fitkit.augment" and not hasattr(step, "mixes")):
            raise TypeError(
                f"augment has {step!r}, but it takes functions (key, x, y) -> (x, y), such as fk.augment.flip()."
            )
    return steps


def mixes(step: Any) -> bool:
    return bool(getattr(step, "mixes", False))


def _chain(steps: Sequence[Callable[..., Any]], key: jax.Array, x: Any, y: Any) -> tuple[Any, Any]:
    count = count_of(x)
    for number, step in enumerate(steps):
        result = step(jax.random.fold_in(key, number), x, y)
        if (
            type(result) is not tuple
            or len(result) != 2
            or any(jnp.shape(a)[:1] != (count,) for a in jax.tree.leaves(result))
        ):
            raise ShapeError(
                f"An augmentation must return (x, y) with the batch's {count} rows, but {step!r} returned "
                f"{jax.tree.map(jnp.shape, result)}."
            )
        x, y = result
    return x, y


def augmented(recipe: Recipe, batch: Rows, key: jax.Array, output_shapes: Callable[[], Any]) -> Rows:
    y = batch.y
    if mixing := [step for step in recipe.augment if mixes(step)]:
        if batch.weights is not None or any(head.ignore_index is not None for head in recipe.heads):
            raise DataError(
                f"{mixing[0]} blends rows, so it cannot keep row weights or ignore_index. Drop one of them."
            )
        for head in recipe.heads:
            y = _averageable(head, y, output_shapes, mixing[0])
    return Rows(*_chain(recipe.augment, key, batch.x, y), batch.weights)


def _averageable(head: Head, y: Any, output_shapes: Callable[[], Any], step: Any) -> Any:
    target = head.target(y)
    if head.loss and head.loss.kind == "custom" and any(a.dtype.kind in "iu" for a in jax.tree.leaves(target)):
        raise DataError(f"{step} would average whole numbers that may be classes. Make the targets one-hot, or floats.")
    if not (head.loss and head.loss.kind == "multiclass") or target is None:
        return y
    if target.shape != (shape := head.output(output_shapes()).shape) and target.size == math.prod(shape[:-1]):
        target = jax.nn.one_hot(target.reshape(shape[:-1]).astype(int), shape[-1])
    if head.key is None or not isinstance(y, dict | tuple):
        return target
    return {**y, head.key: target} if isinstance(y, dict) else (*y[: head.key], target, *y[head.key + 1 :])


def averaged(recipe: Recipe, run: Callable[[Any], Any], x: Any, key: jax.Array) -> Any:
    """The mean over the plain inputs and `recipe.tta` augmented copies; of probabilities, for a classifier."""
    steps = [step for step in recipe.augment if not mixes(step)]
    if not steps:
        raise ValueError("tta needs augmentations other than mixup and cutmix. Compile the model with augment=.")
    others = jax.lax.map(lambda key: run(_chain(steps, key, x, None)[0]), jax.random.split(key, recipe.tta))
    every = jax.tree.map(lambda plain, more: jnp.concatenate([plain[None], more]), run(x), others)
    kinds = {id(head.output(every)): head.loss.kind for head in recipe.heads if head.loss}

    def mean(outputs: jax.Array) -> jax.Array:
        if outputs.ndim > 3 or any(getattr(step, "moves_targets", False) for step in steps):
            raise ShapeError(
                f"The model returns {outputs.shape[1:]}, a value for each position, which a flip or a crop would move. "
                "tta is for one answer a row."
            )
        if kinds.get(id(outputs)) == "multiclass":
            return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0) - math.log(len(outputs))
        if kinds.get(id(outputs)) == "binary":
            return jax.nn.logsumexp(jax.nn.log_sigmoid(outputs), 0) - jax.nn.logsumexp(jax.nn.log_sigmoid(-outputs), 0)
        return outputs.mean(0)

    return jax.tree.map(mean, every)
