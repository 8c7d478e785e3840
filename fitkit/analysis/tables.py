"""Predictions as tables: for pandas, and for the eye."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.base.extras import optional
from fitkit.base.text import abridged
from fitkit.base.trees import named_leaves
from fitkit.errors import DataError

_MOST_COLUMNS = 100_000


def to_pandas(answers: PredictionData) -> Any:
    pandas = optional("pandas", "pandas")
    if answers.parts:
        frames = [to_pandas(part).add_prefix(f"{key}_") for key, part in answers.parts.items()]
        return pandas.concat(frames, axis=1).assign(**({} if answers.losses is None else {"loss": answers.losses}))
    if answers.task == "several":
        answers.require("to_pandas", of=())
    columns: dict[str, np.ndarray] = {}
    if (width := int(np.prod(answers.outputs.shape[1:]))) > _MOST_COLUMNS:
        raise DataError(f"A row has {width:,} outputs, and a frame at most {_MOST_COLUMNS:,}. Use the arrays instead.")
    arrays = {"decoded": answers.decoded, "target": answers.targets, "loss": answers.losses, "weight": answers.weights}
    for name, array in {**arrays, "p": None if answers.task == "regression" else answers.preds}.items():
        if array is not None:
            flat = array.reshape(len(array), int(np.prod(array.shape[1:])))
            flat = flat.astype(np.float32) if flat.dtype.kind == "V" else flat
            is_by_class = array.ndim == 2 and array.shape == answers.outputs.shape and answers.task != "regression"
            suffixes = answers.names if is_by_class else range(flat.shape[1])
            names = [name] if flat.shape[1] == 1 else [f"{name}_{suffix}" for suffix in suffixes]
            columns |= dict(zip(names, flat.T, strict=True))
    return pandas.DataFrame(columns, index=pandas.Index(answers.indices, name="row"))


def _brief(value: np.ndarray) -> str:
    items = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in np.ravel(value)[:4].tolist()]
    return items[0] if np.size(value) == 1 else f"[{', '.join(items)}{', ...' if np.size(value) > 4 else ''}]"


def describe_row(answers: PredictionData, row: int) -> dict[str, str]:
    """What was predicted and how surely, what was right, and the loss."""

    def labels(values: np.ndarray) -> str:
        if answers.task == "multilabel":
            return ", ".join(str(answers.names[place]) for place in np.flatnonzero(values > 0.5)) or "(none)"
        is_soft = answers.task == "multiclass" and values.shape == answers.outputs.shape[1:]
        return _brief(np.array(answers.names)[values.argmax(-1)] if is_soft else values)

    cells = {"row": str(answers.indices[row])}
    if answers.task == "several":
        cells |= {name[1:-1].strip("'"): _brief(leaf[row]) for name, leaf in named_leaves("", answers.decoded).items()}
    else:
        cells["predicted"] = labels(answers.decoded[row])
    if answers.task in ("multiclass", "binary") and answers.decoded[row].size == 1:
        chances, number = answers.preds[row].ravel(), int(answers.rows([row]).encoded("decoded").item())
        chances = chances if answers.task == "multiclass" else np.append(1 - chances, chances)
        cells["probability"] = f"{chances[number]:.3f}"
    if isinstance(answers.targets, np.ndarray) and answers.task != "several":
        cells["actual"] = labels(answers.targets[row])
    if answers.losses is not None:
        cells["loss"] = f"{answers.losses[row]:.4g}"
    return cells


def preview(answers: PredictionData) -> tuple[list[str], list[Sequence[object]]]:
    header = list(describe_row(answers, 0)) if len(answers.indices) else ["row"]
    return header, abridged(len(answers.indices), lambda row: list(describe_row(answers, row).values()))
