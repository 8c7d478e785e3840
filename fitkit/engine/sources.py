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
from fitkit.engine.agreeing import checksum_of
from fitkit.engine.feeds import Arrival, Feed, HostFeed, IndexFeed, Layout, Origin, layouts_of
from fitkit.engine.placement import Resident, can_stay_on, gather, specs_for
from fitkit.engine.recipe import Recipe, Rows, describe
from fitkit.engine.sharing import STREAM_ADVICE, JoinedFeed, SharedFeed, joined_across
from fitkit.errors import DataError, warn
from fitkit.text import some
from fitkit.trees import named_leaves

_ROWS_IN_A_SAMPLE = 16
_SAME_DATA = "Give every process the whole set, split with the same seed. Each then reads its share of each batch."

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

    def _feed(self, *arguments: Any) -> Feed:
        devices = self.recipe.devices
        return HostFeed(*arguments) if devices.team.is_alone else SharedFeed(devices, *arguments)

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What must be the same to resume."""
        return _checksums(self.name, self.rows)

    def require_same_everywhere(self) -> None:
        names = {"classes": self.recipe.classes, "columns": self.recipe.columns}
        self.recipe.devices.team.require_same("their data", self.facts | names, _SAME_DATA)

    def place(self) -> Any:
        """Where the next batch is, beyond the count of those done."""

    def go_back_to(self, place: Any) -> None:
        """Undo the steps that were sent after the one that ended there."""

    def get_state(self) -> Any:
        """The place, for a checkpoint."""

    def set_state(self, state: Any) -> None:
        """Take that back."""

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
            indices = self._batching.indices(order, number, 1)[0]
            share = self._read_share(indices)
            layout = Layout.of(share, number >= self._batching.full).with_rows(len(indices))
            yield Arrival(share, layout, functools.partial(Origin.of, indices))

    def _read_share(self, indices: np.ndarray) -> Rows:
        """No row is read twice for the sake of padding."""
        places = self.recipe.devices.own_rows(len(indices))
        real = places[places < len(indices)]
        share = self._read(indices[real] if len(real) else indices[-1:])
        filled = np.arange(len(places))
        return share if len(real) == len(places) else jax.tree.map(lambda a: np.take(a, filled, 0, mode="clip"), share)


class Arrays(_Indexed):
    is_whole = True

    def __init__(self, recipe: Recipe, name: str, data: Dataset, cutting: Cutting) -> None:
        super().__init__(recipe, name, data, data)
        if self.rows.weights is not None and not self.rows.weights.max() >= np.finfo(self.rows.weights.dtype).tiny:
            raise DataError(f"The {describe(name, 'weights')} are all 0. At least one row must count.")
        self._cut(len(data), cutting)
        self.resident = Resident(self.rows, recipe.devices) if can_stay_on(recipe.devices, self.rows) else None

    def _read(self, indices: np.ndarray) -> Rows:
        return gather(self.rows, indices)

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        if self.resident:
            return IndexFeed(self.rows, self.resident, self._batching, self._order(epoch), done)
        return self._feed(functools.partial(self._arrivals, epoch, done))


class ByIndex(_Indexed):
    def __init__(self, recipe: Recipe, name: str, data: SourceDataset, cutting: Cutting) -> None:
        self._sampled = np.unique(np.linspace(0, len(data) - 1, _ROWS_IN_A_SAMPLE).astype(int))
        super().__init__(recipe, name, data, data._read(self._sampled))
        self._data, self.allow_nan = data, data._allow_nan
        self._cut(len(data), cutting)

    def _read(self, indices: np.ndarray) -> Rows:
        return self.recipe.rows(self.name, self._data._read(indices))

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        return self._feed(functools.partial(self._arrivals, epoch, done), check)

    def require_same_everywhere(self) -> None:
        """Of the sample, the arrays that each process can read twice alike. The others are random on purpose."""
        super().require_same_everywhere()
        team, sample = self.recipe.devices.team, _checksums(self.name, self.rows)
        if any(other != sample for other in team.share("a sample of rows", sample)):
            again = _checksums(self.name, self._read(self._sampled))
            steady = [name for name in sample if not team.any(name, sample[name] != again[name])]
            team.require_same("a sample of their data", {name: sample[name] for name in steady}, _SAME_DATA)

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """Its values may be random, as with augmentation, so only the choice of rows and their shapes count."""
        return {f"{self.name} data": f"{_checksum(self._data._rows)}, in batches of {self.layouts[0].leaves}"}


class Streamed(Source):
    def __init__(self, recipe: Recipe, name: str, reader: Reader, epoch: int, group: int = 1) -> None:
        super().__init__(recipe, name, reader.stream, reader.peek(epoch))
        self._reader, self._group, self.allow_nan = reader, group, reader.stream._allow_nan
        self._is_joined = reader.stream._per_process and not recipe.devices.team.is_alone
        self.batches = reader.stream.steps_per_epoch
        if self._is_joined:
            self._join()
        self.one_batch = Layout.of(self.rows).specs()
        self.steps = self.batches and -(-self.batches // group)
        self.layouts = [Layout.of(self._grouped([self.rows] * min(group, self.batches or group)))]

    def _join(self) -> None:
        """Make the example the whole first batch, and the length that of the longest stream."""
        team = self.recipe.devices.team
        firsts = team.gather("the streams' first batches", checksum_of(self.rows))[:, 0].tolist()
        if len(set(firsts)) < len(firsts):
            raise DataError(
                f"The {describe(self.name, 'stream')} has per_process=True, but two processes have the same first "
                "batch, so its rows would count twice. Shard it by jax.process_index(), or leave per_process out."
            )
        self.rows = joined_across(self.recipe.devices, [self.rows], self.rows)[0]
        lengths = team.gather("the streams' lengths", self.batches or 0)
        self.batches = int(lengths.max()) if lengths.all() else None

    def _grouped(self, batches: list[Rows]) -> Any:
        return batches[0] if self._group == 1 else tuple(batches)

    def _origin(self, number: int) -> Origin:
        return Origin(
            None, f"{'batch' if self._group == 1 else 'group'} {number} of the {describe(self.name, 'stream')}"
        )

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        devices = self.recipe.devices

        def produce(is_cancelled: Callable[[], bool]) -> Iterator[Arrival]:
            read = self._reader.batches(epoch, done * self._group, is_cancelled)
            for number in itertools.count(done + 1):
                batches, place = [], None
                for data, place in itertools.islice(read, self._group):  # noqa: B007
                    try:
                        # Copies, since a loader may reuse its arrays.
                        batches.append(jax.tree.map(np.array, self.recipe.rows(self.name, data)))
                    except DataError as error:
                        raise type(error)(f"In {self._origin(number).text}: {error}") from None
                if not batches:
                    return
                group, origin = self._grouped(batches), functools.partial(self._origin, number)
                checksum = None if self._is_joined or devices.team.is_alone else checksum_of(group)
                share = group if self._is_joined else devices.share_of(group)
                yield Arrival(share, Layout.of(group), origin, place, checksum)

        def check_each(group: Any) -> None:
            for batch in [group] if self._group == 1 else group:
                check(batch)

        if self._is_joined:
            return JoinedFeed(devices, self.rows, self._reader.place, produce, check_each, self.go_back_to)
        return self._feed(produce, check_each, self.go_back_to)

    def go_back_to(self, place: Any) -> None:
        self._reader.place = place and Place(*place)

    def again(self, recipe: Recipe) -> Source:
        return Streamed(recipe, self.name, second_reader(self._reader.stream), 1)

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        stream = self._reader.stream
        kind = (
            f"{self.recipe.devices.team.size} processes' streams, {self.batches} batches" if self._is_joined else stream
        )
        return {f"{self.name} data": f"{kind} of {list(self.example._arrays())}"}

    def require_same_everywhere(self) -> None:
        first = _checksums(f"first batch of the {self.name}", self.rows)
        self.recipe.devices.team.require_same("their data", self.facts | first, STREAM_ADVICE)

    def place(self) -> Any:
        return self._reader.place and tuple(self._reader.place)

    def get_state(self) -> Any:
        return self.recipe.devices.team.share("the streams' places", self.place()) if self._is_joined else self.place()

    def set_state(self, state: Any) -> None:
        self.go_back_to(state[self.recipe.devices.team.rank] if self._is_joined else state)
        self._reader.is_restored = True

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
