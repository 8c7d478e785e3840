"""What a model's outputs mean, and how they become probabilities and labels. This needs NumPy only."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Shape = tuple[int, ...]

# A NumPy or a JAX array. This layer may not import JAX to name its type.
AnyArray: TypeAlias = Any


def without_trailing_ones(shape: Shape) -> Shape:
    """Return the shape without its trailing axes of length 1. The first axis, of the rows, always stays."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return tuple(shape)


def same_but_for_trailing_ones(first: Shape, second: Shape) -> bool:
    """Return whether two shapes differ at most in trailing axes of length 1, as (8,) and (8, 1) do."""
    return without_trailing_ones(first) == without_trailing_ones(second)


def yes_or_no_task(output_shape: Shape) -> Task:
    """Return the task of outputs under a sigmoid loss.

    A row of several logits is a set of labels. In any other shape, each logit is a binary case of its own.
    """
    has_several_logits_per_row = len(output_shape) == 2 and output_shape[1] > 1
    return "multilabel" if has_several_logits_per_row else "binary"


def is_real(targets: AnyArray, ignore_index: int) -> AnyArray:
    """Return a mask that is True for each target that counts, and False where it equals `ignore_index`."""
    # The comparison is in 32 bits, since -1 would wrap around in a type such as uint8.
    dtype = np.int32 if targets.dtype.kind in "biu" else np.float32
    return targets.astype(dtype) != ignore_index


def real_positions(arrays: Sequence[np.ndarray | None], targets: np.ndarray, ignore_index: int) -> list[AnyArray]:
    """Return the arrays with one row for each position, such as a token, whose target is not `ignore_index`.

    Args:
        arrays: Arrays with one value for each row, for each position, or for each class at each position. A value
            for a row is repeated at the row's positions. None stays None.
        targets: The target of each position.
        ignore_index: The target that marks a position to leave out.
    """
    mask = is_real(targets, ignore_index).ravel()
    num_positions = len(mask)

    def select(array: np.ndarray) -> np.ndarray:
        if array.size > num_positions:
            return array.reshape(num_positions, -1)[mask]
        return np.repeat(array.ravel(), num_positions // array.size)[mask]

    return [None if array is None else select(array) for array in arrays]


def probabilities(task: Task, outputs: np.ndarray) -> np.ndarray:
    """Return the softmax of multiclass logits, or the sigmoid of other logits. Regression outputs stay as they are."""
    if task == "regression":
        return outputs
    logits = outputs.astype(np.result_type(outputs.dtype, np.float32), copy=False)
    with np.errstate(invalid="ignore"):
        if task != "multiclass":
            return np.exp(-np.logaddexp(0, -logits))
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)


def decode(task: Task, outputs: np.ndarray, classes: tuple[object, ...] | None, like: Shape | None) -> np.ndarray:
    """Return the predicted labels, or for regression the outputs.

    Args:
        task: What the outputs mean.
        outputs: The model's raw outputs.
        classes: The label of each class index. With None the labels are the indices.
        like: The targets' shape. The result takes it if they differ only in trailing axes of length 1.
    """
    decoded = outputs if task == "regression" else _predicted_labels(task, outputs, classes)
    if like and same_but_for_trailing_ones(decoded.shape, like):
        return decoded.reshape(like)
    return decoded


def _predicted_labels(task: Task, logits: np.ndarray, classes: tuple[object, ...] | None) -> np.ndarray:
    indices = logits.argmax(-1) if task == "multiclass" else (logits > 0).astype(np.int64)
    if task == "binary":
        indices = indices.reshape(without_trailing_ones(indices.shape))
    if classes is None:
        return indices
    return np.array(classes)[indices]
