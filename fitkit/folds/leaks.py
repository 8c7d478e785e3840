"""Noticing that a fold's model has learned from the rows that it is to be scored on."""

import hashlib
from collections.abc import Mapping

import numpy as np

from fitkit.adapters.base import Leaf
from fitkit.base.warner import Warner
from fitkit.data.dataset import Dataset
from fitkit.data.stream import Data
from fitkit.folds.row_keys import as_the_model_takes, row_keys
from fitkit.folds.splitting import Splittable
from fitkit.runtime.parts import ModelParts

_MOST_VALUES_HASHED = 4096
_FLATTERS = "so the scores will be better than on new rows"


def warn_of_validation_rows(
    parts: ModelParts, fold: int, trained_on: Data, train: Splittable, valid: Splittable, all_rows: int
) -> None:
    """Warn if a trainer's data holds most of its fold's validation rows, or is as long as the whole data.

    Rows of which the fold's own training rows have a duplicate prove nothing, and do not count.
    """
    if not isinstance(trained_on, Dataset) or not parts.warner.is_due("fold_leak", "rows"):
        return
    trained = row_keys(trained_on)
    held_out = row_keys(as_the_model_takes(parts.preparation, valid))
    if not np.isin(held_out, trained).any() and len(trained_on) != all_rows:
        return
    allowed = row_keys(as_the_model_takes(parts.preparation, train))
    telling = held_out[~np.isin(held_out, allowed)]
    leaked = int(np.isin(telling, trained).sum())
    if 2 * leaked > len(telling):
        finding = f"trains on {leaked:,} of its {len(valid):,} validation rows"
    elif len(trained_on) == all_rows and not np.isin(trained, allowed).any():
        finding = f"trains on {all_rows:,} rows, as many as the whole data has"
    else:
        return
    parts.warner.warn(
        "fold_leak",
        f"Fold {fold} {finding}, {_FLATTERS}. Give the Trainer the function's first argument, `train`, as its "
        "training data.",
        subject="rows",
    )


def warn_of_preparation(parts: ModelParts, finding: str) -> None:
    """Warn of a `Table` or a `Standardize` that has not learned from its own fold's training rows."""
    kind = type(parts.preparation).__name__
    parts.warner.warn(
        "fold_leak",
        f"{finding}. It has then learned from validation rows, {_FLATTERS}. Build it inside the function, from the "
        f"fold's own rows: fk.{kind}(train, ...).",
        subject="preparation",
    )


def warn_of_weights(warner: Warner, finding: str) -> None:
    """Warn of weights that have been trained on a fold's validation rows."""
    warner.warn(
        "fold_leak",
        f"{finding}. They have then learned from validation rows, {_FLATTERS}. Build and compile a new module inside "
        "the function. Folds may share a part that is frozen and was trained on other data.",
        subject="weights",
    )


def digests_of(arrays: Mapping[str, Leaf]) -> dict[bytes, str]:
    """Return the arrays' names by a digest of their values. Constant arrays are left out, since many are alike."""
    digests = {}
    for name, array in arrays.items():
        if getattr(array, "is_fully_addressable", True):
            values = np.asarray(array).reshape(-1)
            sample = values[:: 1 + len(values) // _MOST_VALUES_HASHED]
            if (sample != sample[:1]).any():
                digests[hashlib.blake2b(sample.tobytes(), digest_size=16).digest()] = name
    return digests
