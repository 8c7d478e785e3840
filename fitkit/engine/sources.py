"""The three kinds of data behind one interface: arrays, rows that are read by index, and streams."""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import blocks
from fitkit.data.batching import Batching, shuffled_order
from fitkit.data.dataset import Dataset, SourceDataset
from fitkit.data.reading import Place, Reader, second_reader
from fitkit.data.stream import Data, Stream
from fitkit.engine.feeds import Arrival, Feed, HostFeed, IndexFeed, Layout, Origin, layouts_of
from fitkit.engine.placement import Resident, fits_on_the_device, gather, specs_for
from fitkit.engine.recipe import Recipe, Rows, describe
from fitkit.errors import DataError, warn
from fitkit.text import some
from fitkit.trees import named_leaves

_ROWS_IN_A_SAMPLE = 16

Check = Callable[[Rows], None]


@dataclass(frozen=True)
class Cutting:
    """How rows become batches. Without a seed they keep their order. A step takes `group` batches."""

    batch_size: int
    drop_last: bool = False
    seed: int | None = None
    group: int = 1


class Source:
    """`example` holds the rows that can be checked beforehand, and `layouts` the batches known to come."""

    example: Dataset
    rows: Rows
    layouts: list[Layout]
    one_batch: Rows
    batch_size: int = 0
    batches: int | None = None
    resident: Resident | None = None
    row_count: int | None = None
    steps: int | None = None
    is_whole = False
    allow_nan = False

    def __init__(self, recipe: Recipe, name: str, data: Data, example: Dataset) -> None:
        self.recipe, self.name, self.example = recipe.with_names_of(data, example), name, example
        self.rows = self.recipe.rows(name, example)
        for target, labels in named_leaves("y", example.y).items():
            classes = self.recipe.classes.get(target, (0,))
            are_numbers = labels.dtype.kind in "iu" and labels.shape[-1:] != (len(classes),)
            if isinstance(classes[0], str) and are_numbers and data._classes(target) != classes:
                warn(
                    f"The {describe(name, 'targets')} are numbers, but the model's classes have names. They are read "
                    f"as places in [{some(classes)}]. If your numbering is another, pass the names."
                )

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        raise NotImplementedError

    def facts(self) -> dict[str, str]:
        """What must be the same to resume."""
        return _checksums(self.name, self.rows)

    def get_state(self) -> Any:
        """Where the next batch is, beyond the count of those done."""

    def set_state(self, state: Any) -> None:
        """Take that back."""

    def go_back_to(self, place: Any) -> None:
        """Undo the steps that were sent after the one that ended there."""

    def again(self, recipe: Recipe) -> "Source":
        """The same data batch by batch, for a pass that leaves this one undisturbed."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what a fit or an evaluation opened."""


class _Indexed(Source):
    def again(self, recipe: Recipe) -> Source:
        other = copy.copy(self)
        other.recipe = recipe
        other._cut(self._count, replace(self._cutting, group=1, seed=0))
        return other

    def _cut(self, count: int, cutting: Cutting) -> None:
        self._count, self._seed, self._cutting = count, cutting.seed, cutting
        plain = Batching.of(count, cutting.batch_size, drop_last=cutting.drop_last)
        self.batch_size, self.batches, self.one_batch = plain.size, plain.steps, specs_for(self.rows, plain.size)
        self._batching = plain.grouped(cutting.group)
        self.row_count, self.steps = self._batching.rows, self._batching.steps
        self.layouts = layouts_of(self.rows, self._batching)

    def _order(self, epoch: int) -> np.ndarray | None:
        return None if self._seed is None else shuffled_order(self._count, self._seed, epoch)

    def _read(self, indices: np.ndarray) -> Rows:
        raise NotImplementedError

    def _arrivals(self, epoch: int, done: int, _: Any) -> Iterator[Arrival]:
        order = self._order(epoch)
        for number in range(done, self._batching.steps):
            batch = self._read(indices := self._batching.indices(order, number, 1)[0])
            layout = Layout.of(batch, number >= self._batching.full)
            yield Arrival(batch, layout, functools.partial(Origin.of, indices))


class Arrays(_Indexed):
    is_whole = True

    def __init__(self, recipe: Recipe, name: str, data: Dataset, cutting: Cutting) -> None:
        super().__init__(recipe, name, data, data)
        if self.rows.weights is not None and not self.rows.weights.max() >= np.finfo(self.rows.weights.dtype).tiny:
            raise DataError(f"The {describe(name, 'weights')} are all 0. At least one row must count.")
        self._cut(len(data), cutting)
        self.resident = Resident(self.rows) if fits_on_the_device(self.rows) else None

    def _read(self, indices: np.ndarray) -> Rows:
        return gather(self.rows, indices)

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        if self.resident:
            return IndexFeed(self.rows, self.resident, self._batching, self._order(epoch), done)
        return HostFeed(functools.partial(self._arrivals, epoch, done))


class ByIndex(_Indexed):
    def __init__(self, recipe: Recipe, name: str, data: SourceDataset, cutting: Cutting) -> None:
        spread = np.unique(np.linspace(0, len(data) - 1, _ROWS_IN_A_SAMPLE).astype(int))
        super().__init__(recipe, name, data, data._read(spread))
        self._data, self.allow_nan = data, data._allow_nan
        self._cut(len(data), cutting)

    def _read(self, indices: np.ndarray) -> Rows:
        return self.recipe.rows(self.name, self._data._read(indices))

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        return HostFeed(functools.partial(self._arrivals, epoch, done), check)

    def facts(self) -> dict[str, str]:
        """Its values may be random, as with augmentation, so only the choice of rows and their shapes count."""
        return {f"{self.name} data": f"{_checksum(self._data._rows)}, in batches of {self.layouts[0].leaves}"}


class Streamed(Source):
    def __init__(self, recipe: Recipe, name: str, reader: Reader, epoch: int, group: int = 1) -> None:
        super().__init__(recipe, name, reader.stream, reader.peek(epoch))
        self._reader, self._group, self.allow_nan = reader, group, reader.stream._allow_nan
        self.batches, self.one_batch = reader.stream.steps_per_epoch, Layout.of(self.rows).specs()
        self.steps = self.batches and -(-self.batches // group)
        self.layouts = [Layout.of(self._joined([self.rows] * min(group, self.batches or group)))]

    def _joined(self, batches: list[Rows]) -> Any:
        return batches[0] if self._group == 1 else tuple(batches)

    def _origin(self, number: int) -> Origin:
        return Origin(
            None, f"{'batch' if self._group == 1 else 'group'} {number} of the {describe(self.name, 'stream')}"
        )

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        def produce(is_cancelled: Callable[[], bool]) -> Iterator[Arrival]:
            read = self._reader.batches(epoch, done * self._group, is_cancelled)
            for number in itertools.count(done + 1):
                batches, place = [], None
                for data, place in itertools.islice(read, self._group):  # noqa: B007
                    try:
                        batches.append(
                            jax.tree.map(np.array, self.recipe.rows(self.name, data))
                        )  # A loader may reuse them.
                    except DataError as error:
                        raise type(error)(f"In {self._origin(number).text}: {error}") from None
                if not batches:
                    return
                group = self._joined(batches)
                yield Arrival(group, Layout.of(group), functools.partial(self._origin, number), place)

        def check_each(group: Any) -> None:
            for batch in [group] if self._group == 1 else group:
                check(batch)

        return HostFeed(produce, check_each, self.go_back_to)

    def go_back_to(self, place: Any) -> None:
        self._reader.place = place and Place(*place)

    def again(self, recipe: Recipe) -> Source:
        return Streamed(recipe, self.name, second_reader(self._reader.stream), 1)

    def facts(self) -> dict[str, str]:
        return {f"{self.name} data": f"{self._reader.stream!r} of {list(self.example._arrays())}"}

    def get_state(self) -> Any:
        return self._reader.place and tuple(self._reader.place)

    def set_state(self, state: Any) -> None:
        self._reader.place, self._reader.is_restored = state and Place(*state), True

    def close(self) -> None:
        self._reader.close()


def source_of(recipe: Recipe, name: str, data: Data | Reader, cutting: Cutting, epoch: int = 1) -> Source:
    if isinstance(data, Stream | Reader):
        return Streamed(recipe, name, Reader(data) if isinstance(data, Stream) else data, epoch, cutting.group)
    return (
        ByIndex(recipe, name, data, cutting) if isinstance(data, SourceDataset) else Arrays(recipe, name, data, cutting)
    )


def _checksum(array: Any) -> str:
    checksum = 0
    for _, block in blocks(array):
        checksum = zlib.crc32(np.ascontiguousarray(block).view(np.uint8).data, checksum)
    return f"{array.dtype} {array.shape} with checksum {checksum:08x}"


def _checksums(split: str, rows: Rows) -> dict[str, str]:
    arrays = named_leaves("x", rows.x) | named_leaves("y", rows.y) | named_leaves("weights", rows.weights)
    return {f"{split} data {name}": _checksum(array) for name, array in arrays.items()}
