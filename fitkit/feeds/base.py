"""A pass over a split as blocks of steps: by index from the device, or stacked from the host."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from fitkit.base.text import some
from fitkit.data.arrays import aligned_empty, device_dtype
from fitkit.data.batch import Rows
from fitkit.data.batching import Batching
from fitkit.errors import DataError
from fitkit.feeds.prefetch import Prefetcher
from fitkit.feeds.resident import Resident, gather, specs_for


class Layout(NamedTuple):
    """The shapes of one step's batch, or of a tuple of batches. One that is `is_rare` gets no loop of its own."""

    tree: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]
    rows: int
    is_rare: bool = False

    @classmethod
    def of(cls, batch: Any, is_rare: bool = False) -> "Layout":
        leaves, tree = jax.tree.flatten(batch)
        rows = leaves[0].shape[0] if isinstance(batch, Rows) else sum(cls.of(part).rows for part in batch)
        return cls(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), rows, is_rare)

    def with_rows(self, rows: int) -> "Layout":
        return self._replace(leaves=tuple(((rows, *shape[1:]), dtype) for shape, dtype in self.leaves), rows=rows)

    def times(self, count: int) -> "Layout":
        leaves = tuple(((shape[0] * count, *shape[1:]), dtype) for shape, dtype in self.leaves)
        return self._replace(leaves=leaves, rows=self.rows * count)

    def specs(self, *stacked: int) -> Any:
        specs = [jax.ShapeDtypeStruct((*stacked, *shape), device_dtype(np.empty(0, t))) for shape, t in self.leaves]
        return self.tree.unflatten(specs)


class Origin(NamedTuple):
    """Where a batch is from: its rows' places in the data, if they have any, and the same in words."""

    rows: list[int] | None
    text: str

    @classmethod
    def of(cls, rows: np.ndarray) -> "Origin":
        return cls(rows.tolist(), f"the batch of the rows {some(rows.tolist(), 16)}")


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive steps. Step i's batch is `data()[indices[i]]`, or `batch(i)`. From the host, they are shares."""

    layout: Layout
    indices: np.ndarray
    data: Callable[[], Any]
    batch: Callable[[int], Any]
    origin: Callable[[int], Origin]
    position_after: Callable[[int], Any] = lambda step: None

    def __len__(self) -> int:
        return len(self.indices)


class Feed(Protocol):
    is_over: bool

    def upcoming(self) -> Layout | None:
        """None at the end, and while the next batch is still being read."""

    def take(self, most: int, capacity: int) -> Block: ...
    def close(self) -> None: ...


class IndexFeed:
    def __init__(self, rows: Rows, resident: Resident, batching: Batching, order: np.ndarray | None, done: int) -> None:
        self._rows, self._resident, self._batching, self._order, self._done = rows, resident, batching, order, done
        self._layouts = layouts_of(rows, batching)
        self.is_over = done >= batching.steps

    def upcoming(self) -> Layout | None:
        return None if self.is_over else self._layouts[self._done >= self._batching.full]

    def take(self, most: int, capacity: int) -> Block:
        layout = self._layouts[self._done >= self._batching.full]
        indices = self._batching.indices(self._order, self._done, min(most, capacity))
        self._done += len(indices)
        self.is_over = self._done >= self._batching.steps
        return Block(
            layout,
            indices,
            self._resident.placed,
            lambda step: gather(self._rows, self._resident.devices.share_of(indices[step])),
            lambda step: Origin.of(indices[step]),
        )

    def close(self) -> None:
        """Nothing runs in the background."""


def layouts_of(rows: Rows, batching: Batching) -> list[Layout]:
    """Of the full batches, and of the last if it differs."""
    sizes = {False: batching.size, True: batching.last}
    return [Layout.of(specs_for(rows, size), is_rare) for is_rare, size in sizes.items() if size]


class HostBatch(NamedTuple):
    """This process's share of a batch, which nothing else holds. `layout` and `checksum` are the whole batch's."""

    batch: Any
    layout: Layout
    origin: Callable[[], Origin]
    place: Any = None
    checksum: int | None = None


class HostFeed:
    """`check` refuses bad values."""

    def __init__(
        self,
        produce: Callable[[Callable[[], bool]], Iterator[HostBatch]],
        check: Callable[[Any], None] | None = None,
    ) -> None:
        def sized(is_cancelled: Callable[[], bool]) -> Iterator[tuple[HostBatch, int]]:
            for arrival in produce(is_cancelled):
                yield arrival, sum(leaf.nbytes for leaf in jax.tree.leaves(arrival.batch))

        self._check, self.is_over = check, False
        self._prefetcher = Prefetcher(sized)

    def upcoming(self) -> Layout | None:
        ready = self._prefetcher.ready(1)
        self.is_over = ready is None
        return ready[0].layout if ready else None

    def take(self, most: int, capacity: int) -> Block:
        ready = self._ready(min(most, capacity))
        arrivals = list(itertools.takewhile(lambda arrival: arrival.layout == ready[0].layout, ready))
        shares, tree = jax.tree.flatten(arrivals[0].batch)
        columns: list[Any] = list(zip(*(jax.tree.leaves(arrival.batch) for arrival in arrivals), strict=True))
        if self._check:
            joined = [np.concatenate(column) for column in columns]
            arrivals = self._checked(arrivals, jax.tree.unflatten(tree, joined))
            columns = [array.reshape(-1, *share.shape) for array, share in zip(joined, shares, strict=True)]
        stacks = [aligned_empty((capacity, *share.shape), device_dtype(share)) for share in shares]
        for stack, column in zip(stacks, columns, strict=True):
            stack[: len(arrivals)] = column[: len(arrivals)]
        arrivals = self._agreed(arrivals)
        self._drop(len(arrivals))
        about = (_batch_of(arrivals), lambda step: arrivals[step].origin(), lambda step: arrivals[step].place)
        return Block(arrivals[0].layout, np.arange(len(arrivals)), lambda: jax.tree.unflatten(tree, stacks), *about)

    def _ready(self, most: int) -> list[HostBatch]:
        return self._prefetcher.ready(most) or []

    def _agreed(self, arrivals: list[HostBatch]) -> list[HostBatch]:
        return arrivals

    def _drop(self, count: int) -> None:
        self._prefetcher.drop(count)

    def _checked(self, arrivals: list[HostBatch], joined: Any) -> list[HostBatch]:
        """Checking all at once is fast. If that fails, those before the bad batch still get their turn."""
        assert self._check is not None
        try:
            self._check(joined)
        except DataError:
            for number, arrival in enumerate(arrivals):
                try:
                    self._check(arrival.batch)
                except DataError as error:
                    if number:
                        return arrivals[:number]
                    raise type(error)(f"In {arrival.origin().text}: {error}") from None
        return arrivals

    def close(self) -> None:
        self._prefetcher.close()


def _batch_of(arrivals: list[HostBatch]) -> Callable[[int], Any]:
    return lambda step: jax.tree.map(lambda array: array.astype(device_dtype(array), copy=False), arrivals[step].batch)
