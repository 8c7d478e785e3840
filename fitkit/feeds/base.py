"""The interface through which a pass over a split gets its batches."""

from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from fitkit.base.text import short_list
from fitkit.data.arrays import device_dtype
from fitkit.data.batch import Rows
from fitkit.data.stream_reader import StreamPosition

# What one step takes. Under accumulation a stream's batches may differ in shape, so they come as a tuple.
StepBatch: TypeAlias = Rows | tuple[Rows, ...]

_ROWS_SHOWN = 16


class Layout(NamedTuple):
    """The shapes and types of one step's batch. Each layout needs a compiled program of its own.

    Attributes:
        tree: The structure of the batch.
        leaves: The shape and dtype of each array.
        rows: The number of rows in the step.
        is_rare: Whether it comes at most once in an epoch, so that a loop over many steps is not worth compiling.
    """

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]
    rows: int
    is_rare: bool = False

    @classmethod
    def of(cls, batch: StepBatch, is_rare: bool = False) -> "Layout":
        """Return the layout of a batch of arrays or of shapes."""
        leaves, tree = jax.tree.flatten(batch)
        rows = batch.row_count if isinstance(batch, Rows) else sum(cls.of(part).rows for part in batch)
        return cls(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), rows, is_rare)

    def with_rows(self, rows: int) -> "Layout":
        """Return the layout of a single batch like this one, with another number of rows."""
        leaves = tuple(((rows, *shape[1:]), dtype) for shape, dtype in self.leaves)
        return self._replace(leaves=leaves, rows=rows)

    def times(self, count: int) -> "Layout":
        """Return the layout of `count` such batches, joined along their rows."""
        leaves = tuple(((shape[0] * count, *shape[1:]), dtype) for shape, dtype in self.leaves)
        return self._replace(leaves=leaves, rows=self.rows * count)

    def specs(self, *stacked: int) -> StepBatch:
        """Return the batch as `ShapeDtypeStruct`s in the device's dtypes, with the leading axes `stacked`."""
        specs = [
            jax.ShapeDtypeStruct((*stacked, *shape), device_dtype(np.empty(0, dtype))) for shape, dtype in self.leaves
        ]
        return self.tree.unflatten(specs)


class Origin(NamedTuple):
    """Where a batch is from, for error messages.

    Attributes:
        rows: The numbers of its rows in the data, or None for a stream.
        text: The same in words, such as "batch 3 of the training stream".
    """

    rows: list[int] | None
    text: str

    @classmethod
    def of(cls, indices: np.ndarray) -> "Origin":
        """Return the origin of a batch of numbered rows."""
        rows = indices.tolist()
        return cls(rows, f"the batch of the rows {short_list(rows, _ROWS_SHOWN)}")


class Block(Protocol):
    """The batches of consecutive steps of one layout, which are numbered from 0.

    A program that loops over the steps reads step i's batch as `data()[indices[i]]`. One that runs a single step is
    given `batch(i)`. With several processes, arrays on the host hold this process's share of each batch.
    """

    @property
    def layout(self) -> Layout:
        """The layout of each step's whole batch."""

    @property
    def indices(self) -> np.ndarray:
        """For each step, its row numbers in resident data, or its index in a stack from the host."""

    def __len__(self) -> int:
        """Return the number of steps."""

    def data(self) -> StepBatch:
        """Return the arrays that `indices` point into."""

    def batch(self, step: int) -> StepBatch:
        """Return one step's batch, on the host."""

    def origin(self, step: int) -> Origin:
        """Return where one step's batch is from."""

    def position_after(self, step: int) -> StreamPosition | None:
        """Return the stream's position after one step's batch, or None if the data is not a stream."""


class Feed(Protocol):
    """One pass over a split. With several processes, all must call `upcoming` and `take` together."""

    @property
    def is_over(self) -> bool:
        """Whether the pass has ended. Ask after `upcoming` has returned None."""

    def upcoming(self) -> Layout | None:
        """Return the layout of the next batch, or None at the end and while that batch is still being read.

        It waits only briefly, so that the caller can answer a stop while the data is slow.
        """

    def take(self, most: int, capacity: int) -> Block:
        """Return from 1 to `most` steps of the layout that `upcoming` has just returned.

        `capacity` is the number of steps that the compiled program has room for, which is a limit too.
        """

    def close(self) -> None:
        """Stop reading ahead."""
