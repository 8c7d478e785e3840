"""Cutting the rows of an epoch into batches."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batching:
    """The sizes of an epoch's batches: some full ones, and perhaps a last one of another size.

    Attributes:
        size: The number of rows in a full batch.
        full: The number of full batches.
        last: The number of rows in the batch after those, or 0 if there is none.

    >>> Batching.of(rows=10, batch_size=4)
    Batching(size=4, full=2, last=2)
    """

    size: int
    full: int
    last: int

    @classmethod
    def of(cls, rows: int, batch_size: int, *, drop_last: bool = False) -> "Batching":
        """Return the batches for this many rows. With `drop_last`, rows that fill no whole batch are left out."""
        size = min(batch_size, rows)
        full, last = divmod(rows, size)
        if drop_last:
            return cls(size, full, last=0)
        if last != 1:
            return cls(size, full, last)
        # A row alone has no batch statistics, so it joins the batch before it.
        if full == 1:
            return cls(size=rows, full=1, last=0)
        return cls(size, full - 1, last=size + 1)

    @property
    def steps(self) -> int:
        """The number of batches."""
        return self.full + 1 if self.last else self.full

    @property
    def rows(self) -> int:
        """The number of rows in all batches together."""
        return self.full * self.size + self.last

    def grouped(self, count: int) -> "Batching":
        """Return the batches that result when every `count` of these are joined, as gradient accumulation needs."""
        size = self.size * count
        full = self.full // count
        if not full:
            return Batching(size=self.rows, full=1, last=0)
        return Batching(size, full, last=self.rows - full * size)

    def indices(self, order: np.ndarray | None, first: int, most: int) -> np.ndarray:
        """Return the row numbers of up to `most` batches of one size, from batch `first` on, as (batches, rows).

        `order` is the epoch's order of the rows. None stands for their own order.
        """
        if first < self.full:
            count = min(most, self.full - first)
            size = self.size
        else:
            count = 1
            size = self.last
        start = first * self.size
        stop = start + count * size
        numbers = np.arange(start, stop) if order is None else order[start:stop]
        return numbers.reshape(count, size)


def shuffled_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order of the rows in an epoch. It depends on the arguments alone, so a resumed fit repeats it."""
    return np.random.default_rng([seed, epoch]).permutation(rows)
