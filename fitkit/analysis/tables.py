"""Predictions as tables: a pandas data frame of all rows, and short texts for previews and plot titles."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fitkit.analysis.prediction_data import SINGLE_LABEL_TASKS, PredictionData
from fitkit.base.extras import import_optional
from fitkit.base.text import abridged
from fitkit.base.trees import named_leaves
from fitkit.data.frames import pandas_index
from fitkit.data.ragged.array import Ragged, map_values
from fitkit.errors import DataError, warn

if TYPE_CHECKING:
    import pandas as pd

_MAX_COLUMNS = 100_000
_MAX_VALUES_IN_A_CELL = 4


def to_pandas(data: PredictionData, by_index: bool | None) -> "pd.DataFrame":
    """Return a frame whose rows go by the data's index, or else by their positions, as `Predictions.to_pandas` says."""
    frame = _by_position(data)
    frames_index = pandas_index(data)
    if by_index:
        labelled = frame.set_axis(data.row_labels.copy())
        return labelled.rename_axis("row") if frames_index is None else labelled
    if by_index is None and frames_index is not None and not frames_index.equals(frame.index):
        warn(
            "The data has an index of its own, but this frame's rows go by their positions, so assigning or joining it "
            "to the data would pair the wrong rows. Call to_pandas(index=True) to keep the data's index, or "
            "to_pandas(index=False) if you mean positions."
        )
    return frame


def _by_position(data: PredictionData) -> "pd.DataFrame":
    """Return a frame with a row for each prediction. With several outputs, each one's key prefixes its columns."""
    pandas = import_optional("pandas", "pandas")
    if data.parts:
        frames = [_by_position(part).add_prefix(f"{key}_") for key, part in data.parts.items()]
        frame = pandas.concat(frames, axis=1)
        return frame if data.losses is None else frame.assign(loss=data.losses)
    if data.task == "several":
        raise data.several_outputs_error("to_pandas")
    width = 1 if isinstance(data.outputs, Ragged) else math.prod(data.outputs.shape[1:])
    if width > _MAX_COLUMNS:
        raise DataError(f"A row has {width:,} outputs, and a frame at most {_MAX_COLUMNS:,}. Use the arrays instead.")

    arrays = {"decoded": data.decoded, "target": data.targets, "loss": data.losses, "weight": data.weights}
    if data.task != "regression":
        arrays["p"] = data.preds
    for place, level in enumerate(data.quantiles or ()):
        arrays[f"q{level:g}"] = map_values(functools.partial(np.take, indices=place, axis=-1), data.outputs)
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array is not None:
            columns |= _as_columns(data, name, array)
    return pandas.DataFrame(columns, index=pandas.Index(data.indices, name="row"))


def preview(data: PredictionData) -> tuple[list[str], list[Sequence[object]]]:
    """Return the header and the rows of a short table, which shows the first and the last predictions."""
    header = list(describe_row(data, 0)) if data.num_rows else ["row"]
    return header, abridged(data.num_rows, lambda row: list(describe_row(data, row).values()))


def describe_row(data: PredictionData, row: int) -> dict[str, str]:
    """Return texts for one row by column name: its index, prediction, probability, target and loss, where known."""
    cells = {"row": str(data.indices[row])}
    if data.task == "several":
        for path, decoded in named_leaves("", data.decoded).items():
            output_name = path[1:-1].strip("'")  # The path is like "['price']" or "[0]".
            cells[output_name] = _describe_values(decoded[row])
    else:
        cells["predicted"] = _describe_labels(data, data.decoded[row])
        if data.task in SINGLE_LABEL_TASKS and data.decoded[row].size == 1 and not isinstance(data.decoded, Ragged):
            cells["probability"] = f"{_probability_of_prediction(data, row):.3f}"
        if isinstance(data.targets, np.ndarray | Ragged):
            cells["actual"] = _describe_labels(data, data.targets[row])
    if data.losses is not None:
        cells["loss"] = f"{data.losses[row]:.4g}"
    return cells


def _as_columns(data: PredictionData, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Return a column for each value in a row of `array`. Their names end in the class, or else in a number."""
    if isinstance(array, Ragged):  # Each cell holds a row's array.
        return {name: np.asarray(array)}
    width = math.prod(array.shape[1:])
    flat = array.reshape(len(array), width)
    if flat.dtype.kind == "V":  # pandas does not know bfloat16 or float8.
        flat = flat.astype(np.float32)
    if width == 1:
        return {name: flat[:, 0]}
    has_column_per_class = array.ndim == 2 and array.shape == data.outputs.shape and data.task != "regression"
    suffixes = data.class_names if has_column_per_class else range(width)
    return {f"{name}_{suffix}": column for suffix, column in zip(suffixes, flat.T, strict=True)}


def _probability_of_prediction(data: PredictionData, row: int) -> float:
    probabilities = data.preds[row].ravel()
    if data.task == "binary":
        probabilities = np.append(1 - probabilities, probabilities)
    class_number = int(data.select_rows([row]).encoded("decoded").item())
    return probabilities[class_number]


def _describe_labels(data: PredictionData, labels: np.ndarray) -> str:
    """Return one row's targets or decoded labels as text, with classes by name."""
    if isinstance(data.outputs, Ragged):
        return _describe_values(labels)
    if data.task == "multilabel":
        names = [str(data.class_names[number]) for number in np.flatnonzero(labels > 0.5)]
        return ", ".join(names) or "(none)"
    are_soft_labels = data.task == "multiclass" and labels.shape == data.outputs.shape[1:]
    if are_soft_labels:
        labels = np.array(data.class_names)[labels.argmax(-1)]
    return _describe_values(labels)


def _describe_values(values: np.ndarray) -> str:
    """Return one value as text, or the first few of several in brackets."""
    shown = np.ravel(values)[:_MAX_VALUES_IN_A_CELL].tolist()
    texts = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in shown]
    if np.size(values) == 1:
        return texts[0]
    if np.size(values) > len(shown):
        texts.append("...")
    return f"[{', '.join(texts)}]"
