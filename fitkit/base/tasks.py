"""What a model's outputs mean, and how they become probabilities and labels. NumPy only."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Shape = tuple[int, ...]


def without_trailing_ones(shape: Shape) -> Shape:
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return tuple(shape)


def same_but_for_trailing_ones(first: Shape, second: Shape) -> bool:
    return without_trailing_ones(first) == without_trailing_ones(second)


def yes_or_no_task(output_shape: Shape) -> Task:
    """A row of several logits is a set of labels; in any other shape each logit is a case of its own."""
    return "multilabel" if len(output_shape) == 2 and output_shape[1] > 1 else "binary"


def is_real(targets: Any, ignore_index: int) -> Any:
    """Compared in 32 bits, since -1 would wrap around in a smaller type."""
    return targets.astype(np.int32 if targets.dtype.kind in "biu" else np.float32) != ignore_index


def real_positions(arrays: Sequence[Any], targets: np.ndarray, ignore_index: int) -> list[Any]:
    """Each position that is not ignored as a row. The arrays have a value for each row, position or class."""
    real = is_real(targets, ignore_index).ravel()

    def select(array: np.ndarray) -> np.ndarray:
        if array.size > len(real):
            return array.reshape(len(real), -1)[real]
        return np.repeat(array.ravel(), len(real) // array.size)[real]

    return [None if array is None else select(array) for array in arrays]


def probabilities(task: Task, outputs: np.ndarray) -> np.ndarray:
    if task == "regression":
        return outputs
    logits = outputs.astype(np.result_type(outputs.dtype, np.float32), copy=False)
    with np.errstate(invalid="ignore"):
        if task != "multiclass":
            return np.exp(-np.logaddexp(0, -logits))
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)


def decode(task: Task, outputs: np.ndarray, classes: tuple[Any, ...] | None, like: Shape | None) -> np.ndarray:
    """The answers in the user's terms; in the shape `like` where only trailing axes of 1 differ."""
    if task == "regression":
        decoded = outputs
    else:
        decoded = outputs.argmax(-1) if task == "multiclass" else (outputs > 0).astype(np.int64)
        if task == "binary":
            decoded = decoded.reshape(without_trailing_ones(decoded.shape))
        if classes is not None:
            decoded = np.array(classes)[decoded]
    return decoded.reshape(like) if like and same_but_for_trailing_ones(decoded.shape, like) else decoded
