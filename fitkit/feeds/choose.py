"""The three kinds of data behind one interface: arrays, rows that are read by index, and streams."""

from fitkit.data.batching import Batching
from fitkit.data.dataset import SourceDataset
from fitkit.data.encoder import Encoder
from fitkit.data.stream import Data, Stream
from fitkit.data.stream_reader import StreamReader
from fitkit.feeds.indexed import Arrays, ByIndex
from fitkit.feeds.source import BatchSpec, Source
from fitkit.feeds.streamed import Streamed, longest
from fitkit.parallel.devices import Devices
from fitkit.parallel.team import Team


def source_of(
    encoder: Encoder, devices: Devices, name: str, data: Data | StreamReader, spec: BatchSpec, epoch: int = 1
) -> Source:
    if isinstance(data, Stream | StreamReader):
        return Streamed(encoder, devices, name, StreamReader(data) if isinstance(data, Stream) else data, epoch, spec)
    if isinstance(data, SourceDataset):
        return ByIndex(encoder, devices, name, data, spec)
    return Arrays(encoder, devices, name, data, spec)


def steps_per_epoch(data: Data, spec: BatchSpec, team: Team) -> int | None:
    """Return the number of steps in an epoch without reading any data, or None for a stream of unknown length."""
    if isinstance(data, Stream):
        with team.together():
            batches = longest(data, team)
    else:
        batches = Batching.of(len(data), spec.batch_size, drop_last=spec.drop_last).steps
    return batches and spec.steps_for(batches)
