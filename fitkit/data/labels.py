"""Class labels: their vocabulary, and the checks that they suit the model's outputs."""

import numpy as np

from fitkit.data.arrays import find_first, is_text
from fitkit.errors import DataError
from fitkit.tasks import Task
from fitkit.text import some

Classes = tuple[str, ...]


def vocabulary(y: np.ndarray | None) -> Classes | None:
    """The sorted distinct labels, if they are text."""
    return tuple(np.unique(y).tolist()) if y is not None and is_text(y) else None


def encode(what: str, y: np.ndarray, classes: Classes | None) -> np.ndarray:
    """Replace text labels by their place in `classes`."""
    if not is_text(y):
        return y
    if classes is None:
        raise DataError(f"The {what} are text, but the training targets are numbers. Label both the same way.")
    known = np.array(classes)
    if found := find_first(y, lambda labels: ~np.isin(labels, known)):
        raise DataError(
            f"The {what} have the label {found[0]!r} at {found[1]}, but the model's classes are "
            f"{some(classes)}. Correct the label, or compile a new model for other classes."
        )
    return np.searchsorted(known, y).astype(np.int32)


def check_labels(what: str, y: np.ndarray, task: Task, output_shape: tuple[int, ...], classes: Classes | None) -> None:
    """Refuse encoded targets that a classifier with these outputs cannot mean."""
    if task == "regression":
        return
    count = output_shape[-1] if task == "multiclass" else 2
    if classes is not None and len(classes) != count:
        fix = f"Give the model {len(classes)} outputs" + ("" if task == "multiclass" else ' and "cross_entropy"')
        raise DataError(
            f"The labels name {len(classes)} classes ({some(classes)}), but the model tells {count} apart. {fix}."
        )
    if task != "multiclass":
        if found := find_first(y, lambda t: ~((t >= 0) & (t <= 1))):
            raise DataError(
                f"The {what} have {found[0]} at {found[1]}, but binary targets run from 0 to 1. Map two classes "
                'to 0 and 1; for more classes use one output each and loss="cross_entropy".'
            )
    elif y.shape[1:] == output_shape[1:]:
        _check_distributions(what, y)
    else:
        _check_class_numbers(what, y, count)


def _check_distributions(what: str, y: np.ndarray) -> None:
    def is_bad(block: np.ndarray) -> np.ndarray:
        return ~(abs(block.sum(-1, dtype=np.float64) - 1) < 0.01) | (block < 0).any(-1)

    if found := find_first(y, is_bad):
        raise DataError(
            f"The {what} have the outputs' shape, so they must be one-hot or probabilities that sum to 1, but "
            f'{found[1]} is {np.array(found[0])}. For several labels a row, use loss="binary_cross_entropy".'
        )


def _check_class_numbers(what: str, y: np.ndarray, count: int) -> None:
    if y.dtype.kind not in "biu" and (found := find_first(y, lambda t: t != np.round(t))):
        raise DataError(
            f"The {what} have {found[0]} at {found[1]}, but class labels are whole numbers. "
            'To predict a quantity, use loss="mse".'
        )
    if found := find_first(y, lambda t: (t < 0) | (t >= count)):
        if y.min() >= 1 and y.max() == count:
            fix = "Perhaps the labels are 1-based: subtract 1."
        elif found[0] < 0:
            fix = "Renumber the labels from 0, or drop the rows that have none."
        else:
            fix = f"Give the model {int(y.max()) + 1} outputs, or renumber the labels from 0 if they are 1-based."
        raise DataError(
            f"The {what} have the label {found[0]} at {found[1]}, but the model's {count} outputs stand for "
            f"the labels 0 to {count - 1}. {fix}"
        )
