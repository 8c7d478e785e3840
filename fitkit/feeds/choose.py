"""Choosing the source for each kind of data: arrays, rows that are read on demand, and streams."""

from fitkit.data.dataset import has_sets
from fitkit.data.encoder import Encoder
from fitkit.data.ragged.array import has_ragged
from fitkit.data.source_dataset import SourceDataset
from fitkit.data.stream import Data, Stream
from fitkit.data.stream_reader import StreamReader
from fitkit.feeds.bucketed import BucketedArraySource, BucketedOnDemandSource
from fitkit.feeds.indexed import ArraySource, OnDemandSource, sample_indices
from fitkit.feeds.order import BatchSpec
from fitkit.feeds.sets import SetsSource
from fitkit.feeds.source import Source
from fitkit.feeds.streamed import StreamSource, batches_per_epoch
from fitkit.parallel.devices import Devices
from fitkit.parallel.team import Team


def source_of(
    encoder: Encoder, devices: Devices, name: str, data: Data | StreamReader, spec: BatchSpec, epoch: int = 1
) -> Source:
    """Return the source of a split.

    Args:
        encoder: Converts the data to rows. The source's own `encoder` also knows the names that this data brings.
        devices: The devices of the run.
        name: The name of the split, for messages.
        data: The data, or the reader of a stream whose position outlasts this source.
        spec: How the rows become steps.
        epoch: The first epoch that will be opened, from which a stream's example is read.
    """
    if isinstance(data, Stream):
        data = StreamReader(data)
    if isinstance(data, StreamReader):
        return StreamSource(encoder, devices, name, data, spec, epoch)
    if isinstance(data, SourceDataset):
        example = data.read(sample_indices(data), allow_ragged=True)
        is_ragged = has_ragged(example.x, example.y) or data.is_ragged()
        kind = BucketedOnDemandSource if is_ragged else OnDemandSource
        return kind(encoder, devices, name, data, example, spec)
    if has_sets(data):
        return SetsSource(encoder, devices, name, data, spec)
    if has_ragged(data.x, data.y):
        return BucketedArraySource(encoder, devices, name, data, spec)
    return ArraySource(encoder, devices, name, data, spec)


def steps_per_epoch(data: Data, spec: BatchSpec, team: Team) -> int | None:
    """Return the number of steps in an epoch without reading any data, or None for a stream of unknown length."""
    if not isinstance(data, Stream):
        return spec.steps_for(spec.batching(len(data)).steps)
    with team.together():
        batches = batches_per_epoch(data, team)
    return batches and spec.steps_for(batches)
