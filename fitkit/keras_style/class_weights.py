"""Checking the argument `class_weight` of `model.fit`, and counting the classes for "balanced"."""

import numpy as np

from fitkit.base.trees import is_tree
from fitkit.data.ragged.array import Ragged
from fitkit.data.stream import Data, Stream
from fitkit.errors import DataError
from fitkit.losses.classification import ClassWeights, Label, WeightsByClass, checked_class_weight
from fitkit.runtime.parts import ModelParts


def resolve_class_weight(
    class_weight: ClassWeights | str | None, parts: ModelParts, train: Data
) -> WeightsByClass | None:
    """Return the weights in the form that the objective takes, or refuse them if its loss has no classes."""
    if class_weight is None:
        return None
    losses = [head.loss for head in parts.objective.heads if head.loss]
    if len(losses) != 1:
        raise ValueError(
            f"class_weight needs a model with one loss=, but this one has {len(losses) or 'none'}. Give the weights to "
            "the loss that they are for: fk.losses.CrossEntropy(class_weight=...)."
        )
    if losses[0].kind == "regression":
        raise ValueError(
            f"class_weight needs classes, but {losses[0].name!r} is a regression loss. Use sample_weight, or "
            'loss="cross_entropy" or "binary_cross_entropy".'
        )
    if not isinstance(class_weight, str):
        return checked_class_weight(class_weight)
    if class_weight != "balanced":
        raise ValueError(f'class_weight is {class_weight!r}, but it must be "balanced" or a dict of numbers by label.')
    return _balanced(train, losses[0].ignore_index)


def _balanced(train: Data, ignore_index: int | None) -> dict[Label, float]:
    """Return weights with which all classes count alike in total, and the mean weight of a row is 1."""
    if isinstance(train, Stream):
        raise DataError(
            'class_weight="balanced" counts the rows of each class, which a Stream cannot tell before it is read. '
            "Give a dict of weights by label."
        )
    y = train.y
    if y is None or is_tree(y) or isinstance(y, Ragged):
        raise DataError('class_weight="balanced" needs targets that are one array, with a class for each row.')
    labels = np.asarray(y).reshape(len(y), -1)
    is_one_hot = labels.shape[1] > 1
    if not is_one_hot and labels.dtype.kind == "f":
        labels = labels.round()
    classes, sizes = np.unique(labels.argmax(1) if is_one_hot else labels, return_counts=True)
    counts = dict(zip(classes.tolist(), sizes.tolist(), strict=True))
    counts.pop(ignore_index, None)
    mean_count = sum(counts.values()) / max(1, len(counts))
    return {label: mean_count / count for label, count in counts.items()}
