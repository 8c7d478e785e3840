"""Which rows form which batch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batching:
    """`full` batches of `size` rows, then one of `last` rows unless that is 0."""

    size: int
    full: int
    last: int

    @classmethod
    def of(cls, rows: int, batch_size: int, *, drop_last: bool = False) -> "Batching":
        size = min(batch_size, rows)
        full, last = divmod(rows, size)
        if drop_last:
            return cls(size, full, 0)
        # A row alone has no batch statistics, so it joins the batch before it.
        if last == 1:
            return cls(size, full - 1, size + 1) if full > 1 else cls(rows, 1, 0)
        return cls(size, full, last)

    def grouped(self, count: int) -> "Batching":
        """With each `count` batches joined into one."""
        full = self.full // count
        return (
            Batching(self.size * count, full, self.rows - full * count * self.size)
            if full
            else Batching(self.rows, 1, 0)
        )

    @property
    def steps(self) -> int:
        return self.full + bool(self.last)

    @property
    def rows(self) -> int:
        return self.full * self.size + self.last

    def indices(self, order: np.ndarray | None, first: int, most: int) -> np.ndarray:
        """Row numbers of up to `most` batches of one size from batch `first` on, a batch per line."""
        count, size = (min(most, self.full - first), self.size) if first < self.full else (1, self.last)
        start = first * self.size
        stop = start + count * size
        return (np.arange(start, stop) if order is None else order[start:stop]).reshape(count, size)


def shuffled_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
