"""Which of a model's outputs have an entry for each position, and cutting those back to each row's length.

One shape cannot tell: (32, 16) may be 16 positions or 16 classes. So shapes are compared at two sets of widths.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.trees import PyTree
from fitkit.data.ragged.array import Ragged
from fitkit.data.ragged.padding import Padding, Widths

# The subject under which `Extents` knows what the model returns.
OUTPUTS = "outputs"


@dataclass(frozen=True)
class Extent:
    """How the second axis of an array depends on the lengths of the rows.

    Attributes:
        axis: The axis of positions that it follows, or None if it follows none.
        offset: How many more entries it has than that axis has positions, such as -1 after a shift by one. It is None
            if the entries are in proportion to the positions, as after a stride.
    """

    axis: int | None = None
    offset: int | None = 0

    @classmethod
    def between(cls, shape: tuple[int, ...], widths: Widths, other: tuple[int, ...], other_widths: Widths) -> "Extent":
        """Return the extent of an array that has `shape` at some widths, and the `other` shape at others."""
        if shape[1:2] == other[1:2]:
            return cls()
        offsets = {
            axis: shape[1] - width
            for axis, (width, other_width) in enumerate(zip(widths, other_widths, strict=True))
            if shape[1] - width == other[1] - other_width
        }
        if not offsets:
            return cls(0, None)
        return cls(*min(offsets.items(), key=lambda item: abs(item[1])))

    def lengths(self, padding: Padding, entries: int) -> PyTree:
        """Return how many of its `entries` are real in each row of a batch."""
        assert self.axis is not None
        lengths = padding.lengths[self.axis]
        if self.offset is None:
            return -(-lengths * entries // padding.widths[self.axis])
        return (lengths + self.offset).clip(0)

    def mask(self, padding: Padding, array: jax.Array) -> jax.Array:
        """Return whether each entry on the second axis of `array` is real, as (rows, entries)."""
        return jnp.arange(array.shape[1]) < self.lengths(padding, array.shape[1])[:, None]


class Extents:
    """Learns the `Extent` of each array that a model or a loss returns, from the first two widths that it is seen at.

    Until the second, an array is taken to follow no positions. So the first trace must be one that is thrown away.
    """

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[tuple[int, ...], Widths]] = {}
        self._known: dict[str, Extent] = {}

    def of(self, subject: str, arrays: PyTree, padding: Padding) -> PyTree:
        """Return the extent of each array in a tree. `subject` tells the tree from all others."""

        def learn(path: jax.tree_util.KeyPath, array: jax.Array) -> None:
            key = subject + jax.tree_util.keystr(path)
            shape, widths = self._first_seen.setdefault(key, (jnp.shape(array), padding.widths))
            if key not in self._known and widths != padding.widths:
                self._known[key] = Extent.between(jnp.shape(array), padding.widths, shape, widths)

        jax.tree.map_with_path(learn, arrays)
        return self.known(subject, arrays)

    def known(self, subject: str, arrays: PyTree) -> PyTree:
        """Return what has been learned of each array in a tree."""
        return jax.tree.map_with_path(
            lambda path, _: self._known.get(subject + jax.tree_util.keystr(path), Extent()), arrays
        )


def cut_back(arrays: PyTree, extents: PyTree, padding: Padding) -> PyTree:
    """Return a batch's arrays, on the host, with those that have an entry for each position as `Ragged` rows."""

    def cut(array: np.ndarray, extent: Extent) -> np.ndarray | Ragged:
        if extent.axis is None:
            return array
        return Ragged.from_padded(array, extent.lengths(padding, array.shape[1]))

    return jax.tree.map(cut, arrays, extents)
