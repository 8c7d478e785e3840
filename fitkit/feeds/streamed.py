"""Ready batches from a loader."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from fitkit.base.scores import TRAIN
from fitkit.data.arrays import checksum_of
from fitkit.data.batch import Rows, describe
from fitkit.data.dataset import arrays_of
from fitkit.data.encoder import Encoder
from fitkit.data.stream import Stream, is_per_process
from fitkit.data.stream_reader import StreamPosition, StreamReader, second_reader
from fitkit.errors import DataError
from fitkit.feeds.base import Feed, HostBatch, Layout, Origin
from fitkit.feeds.multihost import STREAM_ADVICE, JoinedFeed, joined_across
from fitkit.feeds.source import BatchSpec, Check, Source, checksums
from fitkit.parallel.devices import Devices
from fitkit.parallel.team import Team


def longest(stream: Stream, team: Team) -> int | None:
    """The batches in an epoch, which lasts until every process's own stream has ended."""
    if not is_per_process(stream):
        return stream.steps_per_epoch
    lengths = team.gather("the streams' lengths", stream.steps_per_epoch or 0)
    return int(lengths.max()) if lengths.all() else None


class Streamed(Source):
    _advice = STREAM_ADVICE

    def __init__(
        self, encoder: Encoder, devices: Devices, name: str, reader: StreamReader, epoch: int, spec: BatchSpec
    ) -> None:
        super().__init__(encoder, devices, name, reader.stream, reader.peek(epoch))
        group = spec.accumulate
        self._reader, self._group, self.allow_nan = reader, group, reader.allow_nan
        self._is_joined = reader.per_process and not devices.team.is_alone
        self.batches = longest(reader.stream, devices.team)
        if self._is_joined:
            self._join()
        self.one_batch = Layout.of(self.rows).specs()
        self.steps = self.batches and spec.steps_for(self.batches)
        self.layouts = [Layout.of(self._grouped([self.rows] * min(group, self.batches or group)))]

    def _join(self) -> None:
        """Make the example the whole first batch."""
        team = self.devices.team
        firsts = team.gather("the streams' first batches", checksum_of(self.rows))[:, 0].tolist()
        if len(set(firsts)) < len(firsts):
            raise DataError(
                f"The {describe(self.name, 'stream')} has per_process=True, but two processes have the same first "
                "batch, so its rows would count twice. Shard it by jax.process_index(), or leave per_process out."
            )
        self.rows = joined_across(self.devices, [self.rows], self.rows)[0]

    def _grouped(self, batches: list[Rows]) -> Any:
        return batches[0] if self._group == 1 else tuple(batches)

    def _origin(self, number: int) -> Origin:
        return Origin(
            None, f"{'batch' if self._group == 1 else 'group'} {number} of the {describe(self.name, 'stream')}"
        )

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        devices = self.devices

        def produce(is_cancelled: Callable[[], bool]) -> Iterator[HostBatch]:
            read = self._reader.batches(epoch, done * self._group, is_cancelled)
            for number in itertools.count(done + 1):
                batches, place = [], None
                for data, place in itertools.islice(read, self._group):  # noqa: B007
                    try:
                        batches.append(self.encoder.rows(self.name, data))
                    except DataError as error:
                        raise type(error)(f"In {self._origin(number).text}: {error}") from None
                if not batches:
                    return
                group, origin = self._grouped(batches), functools.partial(self._origin, number)
                checksum = None if self._is_joined or devices.team.is_alone else checksum_of(group)
                share = group if self._is_joined else devices.share_of(group)
                yield HostBatch(share, Layout.of(group), origin, place, checksum)

        def check_each(group: Any) -> None:
            for batch in [group] if self._group == 1 else group:
                check(batch)

        if self._is_joined:
            return JoinedFeed(devices, self.rows, self._reader.position, produce, check_each)
        return self._feed(produce, check_each)

    def mark_trained(self, place: Any) -> None:
        self._reader.mark_trained(place)

    def sample(self) -> int | None:
        """The training stream's reader keeps a check of its own."""
        return None if self.name == TRAIN or self._is_joined else checksum_of(self.rows)

    def sample_again(self) -> int | None:
        if self._reader.is_single_iterator:
            return None
        with closing(StreamReader(self._reader.stream)) as reader:
            return checksum_of(self.encoder.rows(self.name, reader.peek(1)))

    def again(self) -> Source:
        return Streamed(self.encoder, self.devices, self.name, second_reader(self._reader.stream), 1, BatchSpec(1))

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        stream = self._reader.stream
        kind = f"{self.devices.team.size} processes' streams, {self.batches} batches" if self._is_joined else stream
        return {f"{self.name} data": f"{kind} of {list(arrays_of(self.example))}"}

    def require_same_everywhere(self) -> None:
        super().require_same_everywhere()
        first = checksums(f"first batch of the {self.name}", self.rows)
        self.devices.team.require_same("their data", first, STREAM_ADVICE)

    def get_state(self) -> Any:
        place = self._reader.position and tuple(self._reader.position)
        return self.devices.team.share("the streams' places", place) if self._is_joined else place

    def set_state(self, state: Any, epoch: int) -> None:
        place = state[self.devices.team.rank] if self._is_joined else state
        self._reader.restore(place and StreamPosition(*place), epoch)

    def close(self) -> None:
        self._reader.close()
