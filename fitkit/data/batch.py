"""Rows of data in the form that a step takes."""

from typing import NamedTuple

import jax
import numpy as np

from fitkit.base.scores import TRAIN, VALID
from fitkit.base.trees import Leaf, PyTree
from fitkit.data.ragged.padding import PaddedInputs, Padding
from fitkit.data.sets.sizes import Largest


class Rows(NamedTuple):
    """A batch or a whole split. Its leaves are host arrays, device arrays or shapes, with one entry per row.

    Attributes:
        x: The inputs, as an array or a pytree of arrays.
        y: The targets, with class labels replaced by their numbers.
        weights: How much each row counts, or None if all count alike.
        remainder: What float32 lost of each target, by the target's name. See `float32_remainder`.
        padding: Which positions are real, if rows of different lengths were padded to make this batch.
        largest: Which set is the largest, if the arrays are sets of different sizes.
    """

    x: PyTree
    y: PyTree = None
    weights: Leaf = None
    remainder: PyTree = None
    padding: Padding | None = None
    largest: Largest | None = None

    @property
    def row_count(self) -> int:
        """The number of rows. Of several sets, it is the rows of the largest that count."""
        index = 0 if self.largest is None else self.largest.index
        return jax.tree.leaves((self.x, self.y))[index].shape[0]

    @property
    def inputs(self) -> PyTree:
        """What the model is called with: `x`, together with the padding if there is any."""
        return self.x if self.padding is None else PaddedInputs(self.x, self.padding)


def describe(split: str, part: str) -> str:
    """Return the words for a part of a split in a message, such as "training inputs" or "targets of 'test'"."""
    if split == TRAIN:
        return f"training {part}"
    if split == VALID:
        return f"validation {part}"
    return f"{part} of {split!r}" if split else part


def float32_remainder(targets: np.ndarray) -> np.ndarray | None:
    """Return what the step's floats lose of the targets, or None if their type loses nothing.

    Metrics add it back, so that they stay accurate for values with a large offset.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    if targets.dtype.itemsize < 4 or targets.dtype == dtype:
        return None
    return np.nan_to_num(targets - targets.astype(dtype)).astype(dtype)
