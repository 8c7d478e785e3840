"""Joining the folds' predictions into those of the whole data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fitkit.analysis.prediction_data import ROW_FIELDS, PredictionData
from fitkit.base.text import short_list
from fitkit.base.trees import PyTree
from fitkit.data.frames import RowLabels
from fitkit.errors import DataError, ShapeError
from fitkit.inference.ragged_rows import joined


def out_of_fold(folds: Sequence[PredictionData], positions: Sequence[np.ndarray], index: RowLabels) -> PredictionData:
    """Return the predictions of all folds in the data's order.

    Args:
        folds: Each fold's predictions.
        positions: The positions in the data of each fold's rows.
        index: The index of the whole data.
    """
    places = np.concatenate(positions)
    return _concatenated(folds, places, index[places]).select_rows(np.argsort(places))


def with_inputs(data: PredictionData, x: PyTree) -> PredictionData:
    """Return predictions with these inputs, in those of each of several outputs too."""
    parts = data.parts and {key: replace(part, x=x) for key, part in data.parts.items()}
    return replace(data, x=x, parts=parts)


def _concatenated(folds: Sequence[PredictionData], places: np.ndarray, index: RowLabels) -> PredictionData:
    folds = _with_the_same_classes(folds)
    first = folds[0]
    arrays: dict[str, PyTree] = {name: _joined_field(name, folds) for name in ROW_FIELDS}
    arrays["indices"] = places
    parts = first.parts and {
        key: _concatenated([(fold.parts or {})[key] for fold in folds], places, index) for key in first.parts
    }
    is_unclear = any(fold.positive_is_unclear for fold in folds)
    return replace(first, **arrays, parts=parts, index=index, positive_is_unclear=is_unclear)


def _joined_field(name: str, folds: Sequence[PredictionData]) -> PyTree:
    values = [getattr(fold, name) for fold in folds]
    if name in ("weights", "loss_denominators") and any(own is not None for own in values):
        values = [np.ones(fold.num_rows) if own is None else own for fold, own in zip(folds, values, strict=True)]
    if any(own is None for own in values):
        return None
    try:
        return joined(values)
    except ShapeError as error:
        raise ShapeError(
            f"The folds' {name} differ in shape, so they cannot be joined. Give every fold's module the same outputs: "
            "count the classes in the whole data, and not in `train`."
        ) from error


def _with_the_same_classes(folds: Sequence[PredictionData]) -> Sequence[PredictionData]:
    """Return the folds with a column for every class that any of them knows."""
    kinds = [(fold.task, fold.classes) for fold in folds]
    if len(set(kinds)) == 1:
        return folds
    if any(task != "multiclass" for task, _ in kinds) or not all(isinstance(own.outputs, np.ndarray) for own in folds):
        found = "; ".join(dict.fromkeys(f"{task} [{short_list(classes or ())}]" for task, classes in kinds))
        raise DataError(
            f"The folds' predictions cannot be joined, since their tasks or classes differ: {found}. Give every fold "
            "the same loss, and the same classes, with fk.Dataset(x, y, classes=...)."
        )
    fullest_first = sorted((fold.class_names for fold in folds), key=len, reverse=True)
    classes = tuple(dict.fromkeys(name for names in fullest_first for name in names))
    return [_with_classes(fold, classes) for fold in folds]


def _with_classes(fold: PredictionData, classes: tuple[object, ...]) -> PredictionData:
    """Return a fold's predictions over these classes. One that it does not know has a probability of 0."""
    columns = [classes.index(name) for name in fold.class_names]
    preds = np.zeros((*fold.preds.shape[:-1], len(classes)), fold.preds.dtype)
    preds[..., columns] = fold.preds
    outputs = np.full_like(preds, np.log(np.finfo(np.float32).tiny))
    outputs += fold.logits().min(-1, keepdims=True)
    outputs[..., columns] = fold.logits()
    return replace(fold, outputs=outputs, preds=preds, classes=classes, from_logits=True)
