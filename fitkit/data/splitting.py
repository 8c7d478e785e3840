"""Choosing the rows to hold out."""

from typing import Any

import numpy as np

from fitkit.base.trees import is_tree
from fitkit.data.arrays import find_first
from fitkit.errors import DataError


def class_numbers(y: Any) -> np.ndarray:
    if y is None or is_tree(y) or (y.dtype.kind == "f" and find_first(y, lambda v: v != np.round(v))):
        found = "there are no targets" if y is None else "the targets are not one array of whole numbers or text"
        raise DataError(f"stratify=True needs class labels, but {found}. Split without it.")
    return np.unique(np.asarray(y), axis=0 if y.ndim > 1 else None, return_inverse=True)[1].ravel()


def stratified_tail(order: np.ndarray, classes: np.ndarray, total: int) -> np.ndarray:
    sizes = np.bincount(classes)
    shares, remainders = np.divmod(sizes * total, len(classes))
    # The rows still owed go to the largest remainders, but last to a class that would lose its last row.
    priority = np.where(shares + 1 < sizes, remainders, -1)
    shares[np.argsort(-priority, kind="stable")[: total - shares.sum()]] += 1
    by_class = order[np.argsort(classes[order], kind="stable")]
    return by_class[np.arange(len(order)) >= np.repeat(np.cumsum(sizes) - shares, sizes)]
