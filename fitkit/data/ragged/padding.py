"""What tells a step which positions of a padded batch are real.

Arrays whose rows have the same lengths, such as tokens and their tags, share one *axis* of positions. A translation
has two: that of the source, and that of the target. Axes are numbered in the order of the arrays, inputs first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.trees import Leaf, PyTree, named_arrays
from fitkit.data.ragged.array import Ragged

# The name of each ragged array, such as "x['tokens']", with the number of its axis.
Axes: TypeAlias = tuple[tuple[str, int], ...]
# For each axis, the number of positions in a padded batch.
Widths: TypeAlias = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Padding:
    """How a batch was padded.

    Attributes:
        lengths: For each axis, the number of real positions in each row.
        widths: For each axis, the number of positions with the padding.
        axes: The axis of each array that was padded.
    """

    lengths: tuple[Leaf, ...]
    widths: Widths = field(metadata={"static": True})
    axes: Axes = field(metadata={"static": True})

    def axis_of(self, name: str) -> int | None:
        """Return the axis of the array with this name, or else of the first padded one within it, if there is one."""
        return next((axis for own, axis in self.axes if own == name or own.startswith(f"{name}[")), None)

    def mask(self, axis: int = 0) -> jax.Array:
        """Return whether each position is real, as (rows, width)."""
        return jnp.arange(self.widths[axis]) < self.lengths[axis][:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PaddedInputs:
    """A batch's inputs on their way to the model, whose adapter hands it the masks that it asks for.

    Attributes:
        x: The inputs.
        padding: How they were padded, or None if every position is real.
    """

    x: PyTree
    padding: Padding | None


def without_padding_info(inputs: PyTree) -> PyTree:
    """Return the arrays of a model's inputs, in the structure that the user gave them."""
    return inputs.x if isinstance(inputs, PaddedInputs) else inputs


@dataclass(frozen=True, eq=False)
class RowLengths:
    """The lengths of all rows of a data set.

    Attributes:
        axes: The axis of each ragged array.
        table: The lengths, as (axes, rows).
    """

    axes: Axes
    table: np.ndarray

    @classmethod
    def by_name(cls, lengths: Mapping[str, np.ndarray]) -> "RowLengths":
        """Return the axes of the arrays that have these lengths."""
        distinct: dict[bytes, int] = {}
        axes = tuple((name, distinct.setdefault(own.tobytes(), len(distinct))) for name, own in lengths.items())
        by_axis = {axis: lengths[name] for name, axis in axes}
        return cls(axes, np.stack(list(by_axis.values())))

    @classmethod
    def of(cls, x: PyTree, y: PyTree = None) -> "RowLengths":
        """Return the lengths of the ragged arrays among inputs and targets. There must be at least one."""
        arrays = named_arrays(x, y)
        return cls.by_name({name: array.lengths for name, array in arrays.items() if isinstance(array, Ragged)})

    @property
    def longest(self) -> Widths:
        """The length of the longest row on each axis."""
        return tuple(self.table.max(1).tolist())

    @property
    def typical(self) -> Widths:
        """For each axis, a fairly short length that differs from the longest and from the other axes'."""
        chosen: list[int] = []
        for lengths, longest in zip(self.table, self.longest, strict=True):
            shorter = np.sort(lengths[(lengths < longest) & (lengths > 0)])
            quartile = int(shorter[len(shorter) // 4]) if len(shorter) else longest - 1
            candidates = [*range(quartile, 0, -1), *range(quartile + 1, longest + len(self.table) + 1)]
            chosen.append(next(length for length in candidates if length != longest and length not in chosen))
        return tuple(chosen)
