"""Applying augmentations: to training batches, and to copies of the inputs for test-time augmentation."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.errors import DataError, ShapeError
from fitkit.losses.sums import count_of
from fitkit.step.heads import Head

# A function `(key, x, y) -> (x, y)` of a whole batch.
Augmentation: TypeAlias = Callable[[jax.Array, PyTree, PyTree], tuple[PyTree, PyTree]]


def resolve_augment(augment: Augmentation | Iterable[Augmentation] | None) -> tuple[Augmentation, ...]:
    """Check this argument of `fk.compile`, and return the augmentations in order."""
    if augment is None:
        return ()
    augmentations = tuple(augment) if isinstance(augment, Iterable) else (augment,)
    for one in augmentations:
        is_uncalled_factory = getattr(one, "__module__", "") == "fitkit.augment" and not hasattr(one, "mixes")
        if not callable(one) or is_uncalled_factory:
            raise TypeError(
                f"augment has {one!r}, but it takes functions (key, x, y) -> (x, y), such as fk.augment.flip()."
            )
    return augmentations


def augment_batch(
    augmentations: Sequence[Augmentation],
    heads: Sequence[Head],
    batch: Rows,
    key: jax.Array,
    output_shapes: Callable[[], PyTree],
) -> Rows:
    """Return an augmented training batch.

    Mixup and CutMix average the targets of two rows, so class numbers are made one-hot first. Only then is
    `output_shapes` called, to learn the number of classes.
    """
    if batch.padding is not None and (mover := next(filter(_moves_positions, augmentations), None)):
        raise DataError(
            f"{mover} would treat the padding of rows of different lengths as data. Use a function (key, x, y) "
            "of your own that leaves each position where it is, or crop the rows to one length."
        )
    y = batch.y
    mixer = next(filter(_mixes_rows, augmentations), None)
    if mixer is not None:
        if batch.weights is not None or any(head.ignore_index is not None for head in heads):
            raise DataError(f"{mixer} blends rows, so it cannot keep row weights or ignore_index. Drop one of them.")
        if not heads:
            _refuse_whole_numbers(y, mixer)
        for head in heads:
            y = _with_soft_target(head, y, output_shapes, mixer)
    x, y = _apply_in_turn(augmentations, key, batch.x, y, heads)
    return Rows(x, y, batch.weights, padding=batch.padding)


def average_over_augmentations(
    augmentations: Sequence[Augmentation],
    heads: Sequence[Head],
    predict: Callable[[PyTree], PyTree],
    x: PyTree,
    key: jax.Array,
    copies: int,
) -> PyTree:
    """Return the mean of `predict` over `x` and this many augmented copies of it.

    For a classifier the probabilities are averaged, and the result is turned back into logits.
    """
    usable = [one for one in augmentations if not _mixes_rows(one)]
    if not usable:
        raise ValueError("tta needs augmentations other than mixup and cutmix. Compile the model with augment=.")

    def predict_copy(key: jax.Array) -> PyTree:
        augmented, _ = _apply_in_turn(usable, key, x, None)
        return predict(augmented)

    of_copies = jax.lax.map(predict_copy, jax.random.split(key, copies))
    stacked = jax.tree.map(lambda plain, more: jnp.concatenate([plain[None], more]), predict(x), of_copies)
    loss_kinds = {id(head.output(stacked)): head.loss.kind for head in heads if head.loss and not head.squashing}

    def mean(outputs: jax.Array) -> jax.Array:
        if outputs.ndim > 3 or any(getattr(one, "moves_targets", False) for one in usable):
            raise ShapeError(
                f"The model returns {outputs.shape[1:]}, a value for each position, which a flip or a crop would move. "
                "tta is for one answer a row."
            )
        kind = loss_kinds.get(id(outputs))
        if kind == "multiclass":
            return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0) - math.log(len(outputs))
        if kind == "binary":
            return jax.nn.logsumexp(jax.nn.log_sigmoid(outputs), 0) - jax.nn.logsumexp(jax.nn.log_sigmoid(-outputs), 0)
        return outputs.mean(0)

    return jax.tree.map(mean, stacked)


def _mixes_rows(augmentation: Augmentation) -> bool:
    return bool(getattr(augmentation, "mixes", False))


def _apply_in_turn(
    augmentations: Sequence[Augmentation], key: jax.Array, x: PyTree, y: PyTree, heads: Sequence[Head] = ()
) -> tuple[PyTree, PyTree]:
    count = count_of(x)
    for number, augmentation in enumerate(augmentations):
        own_key = jax.random.fold_in(key, number)
        result = augmentation(own_key, x, y)
        is_pair = type(result) is tuple and len(result) == 2
        if not is_pair or any(jnp.shape(array)[:1] != (count,) for array in jax.tree.leaves(result)):
            raise ShapeError(
                f"An augmentation must return (x, y) with the batch's {count} rows, but {augmentation!r} returned "
                f"{jax.tree.map(jnp.shape, result)}."
            )
        moved_x, moved_y = result
        pads_targets = getattr(augmentation, "pads", False) and getattr(augmentation, "moves_targets", False)
        if pads_targets and any(head.ignore_index is not None for head in heads):
            # With the same key, targets that are all True come back False where they were padded.
            _, is_inside = augmentation(own_key, x, jax.tree.map(lambda array: jnp.ones(array.shape, bool), y))
            moved_y = _with_padding_ignored(heads, moved_y, is_inside)
        x = moved_x
        y = moved_y
    return x, y


def _with_padding_ignored(heads: Sequence[Head], y: PyTree, is_inside: PyTree) -> PyTree:
    """Return the targets with each head's `ignore_index` at the positions that are not inside the original."""
    for head in heads:
        target = head.target(y)
        if head.ignore_index is not None and target is not None:
            if not jnp.issubdtype(target.dtype, jnp.floating):
                target = target.astype(jnp.int32)  # A mask of uint8 cannot hold -1.
            y = _with_target(head, y, jnp.where(head.target(is_inside), target, head.ignore_index))
    return y


def _with_soft_target(head: Head, y: PyTree, output_shapes: Callable[[], PyTree], mixer: Augmentation) -> PyTree:
    """Return the targets, with this head's in a form that `mixer` can average."""
    target = head.target(y)
    if head.loss_kind == "custom":
        _refuse_whole_numbers(target, mixer)
    if head.loss_kind != "multiclass" or target is None:
        return y
    shape = head.output(output_shapes()).shape
    if target.shape != shape and target.size == math.prod(shape[:-1]):
        target = jax.nn.one_hot(target.reshape(shape[:-1]).astype(int), shape[-1])
    return _with_target(head, y, target)


def _refuse_whole_numbers(target: PyTree, mixer: Augmentation) -> None:
    if any(array.dtype.kind in "iu" for array in jax.tree.leaves(target)):
        raise DataError(
            f"{mixer} would average whole numbers that may be classes. Make the targets one-hot, or floats."
        )


def _with_target(head: Head, y: PyTree, target: jax.Array) -> PyTree:
    """Return the targets with this head's array replaced, in the same kind of container."""
    old = head.target(y)
    return jax.tree.map(lambda array: target if array is old else array, y)


def _moves_positions(augmentation: Augmentation) -> bool:
    """Return whether a built-in augmentation moves or blends values along the second axis."""
    flips = getattr(augmentation, "flipped_axis", None) == 1
    return flips or getattr(augmentation, "pads", False) or _mixes_rows(augmentation)
