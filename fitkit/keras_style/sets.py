"""The arguments of `model.fit` that are about data, as a training set and a validation set."""

import math
from collections.abc import Mapping

from numpy.typing import ArrayLike

from fitkit.base.arguments import number_within
from fitkit.base.trees import PyTree
from fitkit.data.dataset import Dataset, with_weights
from fitkit.data.sets.named import joining_sets
from fitkit.data.splitting import classes_on_one_side
from fitkit.data.stream import Data, Stream, as_data
from fitkit.errors import DataError, warn
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.prepared import prepared_with_targets


def training_and_validation(
    parts: ModelParts,
    x: Data | PyTree,
    y: PyTree,
    sample_weight: ArrayLike | None,
    validation_split: float | None,
    validation_data: Data | PyTree,
) -> tuple[Data, Data | PyTree]:
    """Return a trainer's `train` and `valid`."""
    train = one_set(parts, "train", x, y, sample_weight)
    are_records = isinstance(validation_data, list) and all(isinstance(entry, Mapping) for entry in validation_data)
    if isinstance(validation_data, tuple | list) and not (are_records and parts.preparation):
        if len(validation_data) not in (2, 3):
            raise DataError(
                f"validation_data has {len(validation_data)} entries, but it must be (x, y) or (x, y, weights)."
            )
        return train, one_set(parts, "validation_data", *validation_data)
    if validation_data is not None or validation_split is None:
        return train, validation_data
    fraction = number_within("validation_split", validation_split, 0, 1)
    as_written = "data" if isinstance(x, Dataset) else "fk.Dataset(x, y)"
    return _split_off_last_rows(train, fraction, as_written) if fraction else (train, None)


def one_set(parts: ModelParts, what: str, x: Data | PyTree, y: PyTree = None, weights: ArrayLike | None = None) -> Data:
    """Return inputs, targets and row weights as one set, which is prepared. `what` names it in errors."""
    if isinstance(x, Dataset | Stream):
        if y is not None or weights is not None:
            raise DataError(
                f"x is a {type(x).__name__}, which brings its own targets and weights, so y and sample_weight must be "
                "left out. Give weights to fk.Dataset(x, y, weights=...), or in batches (x, y, weights)."
            )
        return prepared_with_targets(parts, x, what)
    rows = prepared_with_targets(parts, x if y is None else (x, y), what)
    if isinstance(rows, Dataset):
        return rows if weights is None else with_weights(rows, weights)
    if y is None and weights is None:
        x = joining_sets(x, parts.takes_sets)
        if isinstance(x, Dataset) or (isinstance(x, tuple) and len(x) == 2):
            return as_data("x", x)
    return Dataset(x, y, weights=weights)


def _split_off_last_rows(data: Data, fraction: float, as_written: str) -> tuple[Dataset, Dataset]:
    if isinstance(data, Stream):
        raise DataError("validation_split needs rows, but x is a Stream. Pass a second one as validation_data.")
    train_count = math.floor(len(data) * (1 - fraction))  # Keras rounds in this way.
    if not 0 < train_count < len(data):
        raise DataError(
            f"validation_split={fraction} leaves {train_count} of {len(data)} rows for training, but each side needs "
            "at least one. Choose another share."
        )
    if finding := classes_on_one_side(data.y, train_count):
        warn(
            f"validation_split takes the last rows, and {finding}, so the validation scores will mislead. The rows "
            f"seem to be sorted. Shuffle them first, or write train, valid = {as_written}.split("
            f"{fraction}, stratify=True) and model.fit(train, validation_data=valid)."
        )
        return data[:train_count], data[train_count:]
    return data.split(1 - train_count / len(data), shuffle=False)  # The windows of a series get their gap here.
