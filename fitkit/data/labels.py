"""Class labels: their vocabulary, and the checks that they suit the model's outputs."""

from typing import Any

import numpy as np

from fitkit.base.tasks import Task
from fitkit.base.text import some
from fitkit.data.arrays import find_first, is_text
from fitkit.errors import DataError

Classes = tuple[Any, ...]


def given_classes(classes: Any) -> Classes | None:
    if classes is not None and (isinstance(classes, str) or not all(isinstance(name, str) for name in classes)):
        raise DataError(f"classes is {classes!r}, but it must be a list of the text labels.")
    return None if classes is None else tuple(dict.fromkeys(map(str, classes)))


def encode(what: str, y: np.ndarray, classes: Classes | None) -> np.ndarray:
    """Replace labels by their place in `classes`. Where those are text, numbers are taken as such places."""
    has_names = classes is not None and isinstance(classes[0], str)
    if not is_text(y) and (classes is None or has_names):
        return y
    if is_text(y) and not has_names:
        raise DataError(
            f"The {what} are text, but the training targets are numbers, or their classes are unknown. Label both the "
            "same way; give a stream its classes, as in fk.Stream(batches, classes=[...])."
        )
    return places(what, y, classes, "compile a new model for other classes").astype(np.int32)


def places(what: str, y: np.ndarray, classes: Classes | None, other_fix: str) -> np.ndarray:
    known = np.array(classes)
    if found := find_first(y, lambda labels: ~np.isin(labels, known)):
        raise DataError(
            f"The {what} have the label {found[0]!r} at {found[1]}, but the classes are {some(known.tolist())}. "
            f"Correct the label, or {other_fix}."
        )
    order = np.argsort(known)
    return order[np.searchsorted(known, y, sorter=order)]


def check_labels(
    what: str, y: np.ndarray, task: Task, width: int, is_soft: bool, classes: Classes | None, ignore_index: int | None
) -> None:
    """Refuse encoded targets that a classifier with `width` logits cannot mean."""
    if task == "regression":
        return
    ignored = np.nan if ignore_index is None else ignore_index
    count = width if task == "multiclass" else 2
    if classes is not None and len(classes) != count:
        fix = f"Give the model {len(classes)} outputs" + ("" if task == "multiclass" else ' and "cross_entropy"')
        if len({str(name).strip().casefold() for name in classes}) < len(classes):
            fix = "Some differ only in spaces or case: make them the same"
        raise DataError(
            f"The labels name {len(classes)} classes ({some(classes)}), but the model tells {count} apart. {fix}."
        )
    if task != "multiclass":
        if found := find_first(y, lambda t: ~((t >= 0) & (t <= 1) | (t == ignored))):
            raise DataError(
                f"The {what} have {found[0]} at {found[1]}, but binary targets run from 0 to 1. Map two classes "
                'to 0 and 1; for more classes use one output each and loss="cross_entropy".'
            )
    elif is_soft:
        _check_distributions(what, y)
    else:
        _check_class_numbers(what, y, count, ignored)


def _check_distributions(what: str, y: np.ndarray) -> None:
    def is_bad(block: np.ndarray) -> np.ndarray:
        return ~(abs(block.sum(-1, dtype=np.float64) - 1) < 0.01) | (block < 0).any(-1)

    if found := find_first(y, is_bad):
        raise DataError(
            f"The {what} have the outputs' shape, so they must be one-hot or probabilities that sum to 1, but "
            f'{found[1]} is {np.array(found[0])}. For several labels a row, use loss="binary_cross_entropy".'
        )


def _check_class_numbers(what: str, y: np.ndarray, count: int, ignored: float) -> None:
    if y.dtype.kind not in "biu" and (found := find_first(y, lambda t: t != np.round(t))):
        raise DataError(
            f"The {what} have {found[0]} at {found[1]}, but class labels are whole numbers. "
            'To predict a quantity, use loss="mse".'
        )
    if found := find_first(y, lambda t: ((t < 0) | (t >= count)) & (t != ignored)):
        y = np.asarray(y)
        if y.min() >= 1 and y.max() == count:
            fix = "Perhaps the labels are 1-based: subtract 1."
        elif found[0] < 0:
            fix = f"Renumber the labels; or for padding use fk.losses.CrossEntropy(ignore_index={found[0]})."
        else:
            fix = f"Give the model {int(y.max()) + 1} outputs, or renumber the labels from 0 if they are 1-based."
        raise DataError(
            f"The {what} have the label {found[0]} at {found[1]}, but the model's {count} outputs stand for "
            f"the labels 0 to {count - 1}. {fix}"
        )
