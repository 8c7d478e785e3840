"""Sources whose rows differ in length. Each batch is padded, on the host, to the widths of its bucket."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from fitkit.base.trees import Leaf, PyTree, map_named
from fitkit.data.arrays import device_dtype
from fitkit.data.batch import Rows
from fitkit.data.dataset import Dataset
from fitkit.data.encoder import Encoder
from fitkit.data.ragged.array import Ragged, has_ragged
from fitkit.data.ragged.buckets import MOST_STEPS_IN_A_RUN, BucketedStep, Buckets
from fitkit.data.ragged.padding import Axes, Padding, RowLengths, Widths
from fitkit.data.source_dataset import SourceDataset
from fitkit.errors import DataError, ShapeError
from fitkit.feeds.base import Feed, Layout, Origin
from fitkit.feeds.host import Check, HostBatch, HostFeed
from fitkit.feeds.indexed import ArraySource, IndexedSource, OnDemandSource
from fitkit.feeds.multihost import queue_of
from fitkit.feeds.order import BatchSpec
from fitkit.feeds.prefetch import IsCancelled
from fitkit.feeds.resident import bytes_of, gather, specs_for
from fitkit.feeds.source import Source
from fitkit.parallel.devices import Devices


class BucketedSource(IndexedSource):
    """A source whose steps are chosen by `Buckets`. Its `rows` are not padded, and its `one_batch` is the widest."""

    lengths: RowLengths

    def _set_shapes(self) -> None:
        spec = self._spec
        steps = spec.batching(self._length).grouped(spec.accumulate)
        self._buckets = Buckets(self.lengths, steps, groups_rows=spec.seed is not None or spec.is_evaluation)
        self.one_batch = padded_specs(self.rows, self.lengths.axes, self.batch_size, self.lengths.longest)
        self.layouts = [
            Layout.of(padded_specs(self.rows, self.lengths.axes, count, widths), is_rare=count != steps.size)
            for count, widths in self._buckets.shapes()
        ]
        # A call is sent a whole chunk, however few steps it has.
        largest = max(bytes_of(layout.specs()) for layout in self.layouts)
        self.chunk_bytes = min(Source.chunk_bytes, 2 * MOST_STEPS_IN_A_RUN * largest)

    def _host_feed(self, epoch: int, done: int, check: Check | None) -> Feed:
        def produce(_: IsCancelled) -> Iterator[HostBatch]:
            for step in self._buckets.epoch(self._spec.seed, epoch, done):
                yield self._host_batch(step, check)

        return HostFeed(queue_of(produce, self.devices.team, self.chunk_bytes))

    def _host_batch(self, step: BucketedStep, check: Check | None) -> HostBatch:
        origin = functools.partial(Origin.of, step.indices)
        rows = self._read(self.devices.share_of(step.indices))
        try:
            if check:  # The padding is no label, so this comes first.
                check(rows)
            share = padded(rows, self.lengths.axes, step.widths)
        except DataError as error:
            raise type(error)(f"In {origin().text}: {error}") from None
        count = len(step.indices)
        layout = Layout.of(share, is_rare=count != self.layouts[0].rows).with_rows(count)
        return HostBatch(share, layout, origin)


class BucketedArraySource(BucketedSource, ArraySource):
    """Rows of different lengths in memory."""

    def __init__(self, encoder: Encoder, devices: Devices, name: str, data: Dataset, spec: BatchSpec) -> None:
        self.lengths = RowLengths.of(data.x, data.y)
        super().__init__(encoder, devices, name, data, spec)


class BucketedOnDemandSource(BucketedSource, OnDemandSource):
    """Rows of different lengths that are read on demand. Each is read once beforehand, to learn its length."""

    def __init__(
        self, encoder: Encoder, devices: Devices, name: str, data: SourceDataset, example: Dataset, spec: BatchSpec
    ) -> None:
        self.lengths = data.row_lengths()
        super().__init__(encoder, devices, name, data, example, spec)

    def _read(self, indices: np.ndarray) -> Rows:
        return self.encoder.rows(self.name, self._data.read(indices, allow_ragged=True))


def padded(rows: Rows, axes: Axes, widths: Widths) -> Rows:
    """Return rows as one batch in the device's dtypes, in which the arrays that `axes` names are filled with zeros."""
    axis_of = dict(axes)
    lengths: dict[int, np.ndarray] = {}

    def pad(name: str, array: Leaf) -> np.ndarray:
        if name not in axis_of and not isinstance(array, Ragged):
            return array.astype(device_dtype(array), copy=False)
        ragged = Ragged.of(array)
        axis = axis_of.get(name)
        if axis is None or ragged.lengths.max() > widths[axis]:
            raise _changed_length(name)
        if not np.array_equal(lengths.setdefault(axis, ragged.lengths), ragged.lengths):
            raise _changed_length(name)
        return ragged.padded(widths[axis], device_dtype(array))

    batch = _map_arrays(pad, rows)
    padding = Padding(tuple(lengths[axis].astype(np.int32) for axis in range(len(widths))), widths, axes)
    return batch._replace(padding=padding)


def padded_specs(rows: Rows, axes: Axes, count: int, widths: Widths) -> Rows:
    """Return the shapes of a batch of `count` such rows, at these widths."""
    return specs_for(padded(cropped(rows, axes, widths, np.zeros(1, int)), axes, widths), count)


def cropped(rows: Rows, axes: Axes, widths: Widths, indices: np.ndarray) -> Rows:
    """Return the rows at `indices`, without any positions beyond these widths."""
    axis_of = dict(axes)

    def crop(name: str, array: Leaf) -> Leaf:
        if name not in axis_of:
            return array
        return Ragged.joined_rows([row[: widths[axis_of[name]]] for row in array])

    return _map_arrays(crop, gather(rows, indices))


def first_rows(x: PyTree, count: int) -> PyTree:
    """Return the first rows of some inputs, which may be ragged, as a model takes them."""
    rows = gather(Rows(x), np.arange(count))
    if not has_ragged(x):
        return rows.x
    lengths = RowLengths.of(rows.x)
    return padded(rows, lengths.axes, lengths.longest).inputs


def _map_arrays(function: Callable[[str, Leaf], Leaf], rows: Rows) -> Rows:
    """Apply a function of a name and an array to the inputs, the targets and the targets' remainders."""
    remainder = rows.remainder and {name: map_named(function, name, array) for name, array in rows.remainder.items()}
    return rows._replace(x=map_named(function, "x", rows.x), y=map_named(function, "y", rows.y), remainder=remainder)


def _changed_length(name: str) -> ShapeError:
    return ShapeError(
        f"{name} has a row of another length than when the source was first read, and the batches were planned by "
        "those lengths. Give each row the same length at every read. A random crop may move, but not change its size."
    )
