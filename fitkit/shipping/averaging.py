"""The mean of several models' outputs, as pure JAX functions."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.tasks import without_trailing_ones
from fitkit.base.trees import PyTree, in_builtin_containers, with_entry
from fitkit.data.labels import Classes
from fitkit.errors import ShapeError
from fitkit.losses.sums import as_float
from fitkit.step.heads import Head, OutputKey

# This stands for the logarithm of a probability of 0. An infinity would turn into NaN when it is subtracted.
_IMPOSSIBLE = -1e30


class ClassOrders(NamedTuple):
    """The classes of one output: those of the ensemble, and those of each member."""

    joint: Classes
    by_member: Sequence[Classes]


def average(
    heads_by_member: Sequence[Sequence[Head]], classes: Mapping[OutputKey, ClassOrders], outputs: Sequence[PyTree]
) -> PyTree:
    """Return the mean of the members' values, and for a classifier's output the logits of their mean probability."""
    outputs = list(outputs)
    means: dict[OutputKey, jax.Array] = {}
    for head in heads_by_member[0]:
        if head.loss is None or not head.loss.classifies:
            continue
        own_heads = [next(own for own in heads if own.key == head.key) for heads in heads_by_member]
        logits = [as_float(own.as_logits(own.output(output))) for own, output in zip(own_heads, outputs, strict=True)]
        mean_of = _mean_of_sigmoids if head.loss_kind == "binary" else _mean_of_softmaxes
        mean = mean_of(logits, classes.get(head.key))
        if head.key is None:
            return mean
        means[head.key] = mean
        outputs = [with_entry(output, head.key, mean) for output in outputs]
    result = _mean_of_values(outputs)
    for key, mean in means.items():
        result = with_entry(result, key, mean)
    return result


def _mean_of_values(outputs: Sequence[PyTree]) -> PyTree:
    def mean(*arrays: jax.Array) -> jax.Array:
        if not jnp.issubdtype(arrays[0].dtype, jnp.inexact):
            raise ShapeError(
                f"These models cannot be averaged: they return an array of {arrays[0].dtype}, such as class numbers or "
                "ids, whose mean stands for nothing. Return logits or values."
            )
        first, *others = map(as_float, _in_one_shape(arrays))
        return sum(others, first) / len(arrays)

    plain = [in_builtin_containers(output) for output in outputs]
    structures: list[object] = [jax.tree.structure(output) for output in plain]
    for index, structure in enumerate(structures):
        if structure != structures[0]:
            raise _mismatch(index, jax.tree.map(jnp.shape, plain[0]), jax.tree.map(jnp.shape, plain[index]))
    has_one_type = len({jax.tree.structure(output) for output in outputs}) == 1
    return jax.tree.map(mean, *(outputs if has_one_type else plain))


def _mean_of_softmaxes(logits: Sequence[jax.Array], orders: ClassOrders | None) -> jax.Array:
    if orders is None or all(own == orders.joint for own in orders.by_member):
        return _log_of_mean([jax.nn.log_softmax(own) for own in _in_one_shape(logits)])
    aligned = []
    for index, (own, classes) in enumerate(zip(logits, orders.by_member, strict=True)):
        if own.shape[-1] < len(classes):
            raise ShapeError(
                f"models[{index}] returns {own.shape}, but it has {len(classes)} classes. Give it an output for each."
            )
        # A module that was built for all classes has spare outputs in a fold that lacks one. They stand for no class.
        log_probabilities = jax.nn.log_softmax(own[..., : len(classes)])
        places = np.array([classes.index(label) if label in classes else -1 for label in orders.joint])
        aligned.append(jnp.where(places >= 0, log_probabilities[..., np.maximum(places, 0)], _IMPOSSIBLE))
    return _log_of_mean(_in_one_shape(aligned))


def _mean_of_sigmoids(logits: Sequence[jax.Array], orders: ClassOrders | None) -> jax.Array:
    logits = _in_one_shape(logits)
    if orders is not None:
        is_reversed = [classes[-1] != orders.joint[-1] for classes in orders.by_member]
        logits = [-own if reverse else own for own, reverse in zip(logits, is_reversed, strict=True)]
    yes = _log_of_mean([jax.nn.log_sigmoid(own) for own in logits])
    no = _log_of_mean([jax.nn.log_sigmoid(-own) for own in logits])
    return yes - no


def _log_of_mean(logarithms: Sequence[jax.Array]) -> jax.Array:
    """Return the logarithm of the mean of probabilities, given theirs, with no loss of those that are tiny."""
    finite = [jnp.maximum(own, _IMPOSSIBLE) for own in logarithms]
    largest = functools.reduce(jnp.maximum, finite)
    first, *others = (jnp.exp(own - largest) for own in finite)
    return largest + jnp.log(sum(others, first)) - math.log(len(logarithms))


def _in_one_shape(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Return the arrays in the first one's shape. They may differ in trailing axes of 1, as (8,) and (8, 1) do."""
    shape = arrays[0].shape
    for index, array in enumerate(arrays):
        if without_trailing_ones(array.shape)[1:] != without_trailing_ones(shape)[1:]:
            raise _mismatch(index, shape, array.shape)
    return [array.reshape(shape) for array in arrays]


def _mismatch(index: int, expected: object, found: object) -> ShapeError:
    return ShapeError(
        f"These models cannot be averaged: for one batch, models[0] returns {expected}, but models[{index}] returns "
        f"{found}. Give all the same last layer."
    )
