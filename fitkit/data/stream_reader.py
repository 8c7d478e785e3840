"""Reading a stream's passes, and finding a place in one again."""

import copy
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fitkit.base.trees import map_leaves
from fitkit.data.arrays import checksum_of
from fitkit.data.dataset import Dataset, parts_of
from fitkit.data.stream import Stream, can_seek
from fitkit.errors import DataError, warn

_END = object()


class StreamPosition(NamedTuple):
    """The position just after one of an iterator's batches.

    Attributes:
        read: How many batches the iterator had given.
        state: What its `get_state` returned, if it has that method.
        first: The checksum of its first batch.
        first_state: The checksum of its state after that batch.
    """

    read: int
    state: Any
    first: int
    first_state: int | None = None


class StreamReader:
    """Reads a stream, epoch by epoch.

    Prefetching runs far ahead of training. So a reader `for_training` keeps each batch until `mark_trained` has
    passed it, and gives it again after a stop or a rollback. If the stream has `steps_per_epoch`, such a reader also
    goes on from one epoch into the next.
    """

    def __init__(self, stream: Stream, *, for_training: bool = False) -> None:
        self.stream = stream
        self.allow_nan = stream._allow_nan
        self.per_process = stream._per_process
        self.is_single_iterator = isinstance(stream._batches, Iterator)
        self.position: StreamPosition | None = None  # That of the last batch that was trained on.
        self._for_training = for_training
        self._goes_on = (for_training or stream._is_one_shot) and stream._limit is not None and not stream._takes_epoch
        self._iterator: Any = None
        self._epoch = 0
        self._last_read = StreamPosition(0, None, 0)
        self._unused: deque[tuple[Dataset, StreamPosition]] = deque()
        self._follows_place = False  # Whether the unused batches, and then the iterator, go on from `place`.
        self._example: Dataset | None = None

    def peek(self, epoch: int) -> Dataset:
        """Return the first batch. The pass keeps it, so that looking changes no loader's order."""
        if self._example is None:
            self._start_over(epoch)
            if (first := self._read()) is None:
                raise DataError("The stream gives no batch. Check its filters, and that it can be iterated again.")
            self._unused.append(first)
            self._example = first[0]
        return self._example

    def batches(
        self, epoch: int, done: int, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Dataset, StreamPosition]]:
        """Yield the rest of an epoch, of which `done` batches were used."""
        goes_on = done or self._goes_on
        if not (goes_on and self._follows_place):
            self._seek(epoch, self.position if goes_on else None, is_cancelled)
        waiting = deque(self._unused)
        if not self._for_training:
            self._unused.clear()
        limit = self.stream._limit
        for number in itertools.count(done) if limit is None else range(done, limit):
            item = waiting.popleft() if waiting else self._read_on(epoch)
            if item is None and (limit or not number):
                raise DataError(
                    f"The stream ended after {number} batches of epoch {epoch}, but {limit or 'some'} were "
                    "expected. Lower steps_per_epoch, or make sure that it can be iterated again."
                )
            if item is None:
                return
            yield item

    def mark_trained(self, place: StreamPosition | None) -> None:
        """Let go of the batches up to this place, which `batches` has given."""
        while place is not None and self.position is not place:
            self.position = self._unused.popleft()[1]

    def restore(self, place: StreamPosition | None, epoch: int) -> None:
        """Go on from a checkpoint's place, which lies in `epoch`, and warn if the stream has changed since."""
        self.position = place
        self._follows_place = False
        if place is None:
            return
        if self.stream._takes_epoch and self._epoch != epoch:
            self._start_over(epoch)
            self._unused.extend(filter(None, [self._read()]))
        # An iterator that began in another state is random on purpose, and `set_state` will bring it back.
        is_comparable = place.state is None or place.first_state == self._last_read.first_state
        if is_comparable and place.first != self._last_read.first:
            warn(
                "The stream gives other batches than before the restart, so the run goes on, but not to the same "
                "bits. If its data has changed, undo that or start anew. If it shuffles, make its order depend on "
                "the epoch alone: fk.Stream(lambda epoch: ...)."
            )

    def _seek(self, epoch: int, place: StreamPosition | None, is_cancelled: Callable[[], bool]) -> None:
        """Make the batch after `place`, or with None the epoch's first, the next one."""
        wanted = place.read if place else 0
        position = self._unused[0][1].read - 1 if self._unused else self._last_read.read
        is_of_this_epoch = self._epoch == epoch or not self.stream._takes_epoch
        if self._iterator is None or not is_of_this_epoch or (position > wanted and not self.stream._is_one_shot):
            self._start_over(epoch)
        while self._unused and self._unused[0][1].read <= wanted:
            self._unused.popleft()
        if place and place.state is not None:
            self._iterator.set_state(place.state)
            self._unused.clear()
            self._last_read = place
        while place and (read := self._last_read.read) < wanted:
            if is_cancelled():
                return
            if next(self._iterator, _END) is _END:
                raise DataError(f"The stream ended after {read} batches, but it had {wanted} before.")
            self._last_read = place._replace(read=read + 1)
        self._follows_place = True

    def _start_over(self, epoch: int) -> None:
        self._unused.clear()
        self._follows_place = False
        self._open(epoch)

    def _open(self, epoch: int) -> None:
        self._release()
        self._iterator = self.stream._open(epoch)
        self._epoch = epoch
        self._last_read = StreamPosition(0, None, 0)

    def _read_on(self, epoch: int) -> tuple[Dataset, StreamPosition] | None:
        """Read the next batch. A stream that goes on from epoch to epoch begins again when it ends."""
        item = self._read()
        if item is None and self._goes_on and self._last_read.read >= (self.stream._limit or 0):
            self._open(epoch)
            item = self._read()
        if item is not None and self._for_training:
            self._unused.append(item)
        return item

    def _read(self) -> tuple[Dataset, StreamPosition] | None:
        before = self._last_read
        try:
            if (item := next(self._iterator, _END)) is _END:
                return None
            batch = Dataset._of_batch(*parts_of(item))
        except Exception as error:
            error.add_note(f"Raised while reading batch {before.read + 1} of the stream.")
            raise
        # Copies, since a loader may reuse its arrays.
        batch._x, batch._y, batch._weights = (map_leaves(np.array, part) for part in (batch.x, batch.y, batch.weights))
        state = copy.deepcopy(self._iterator.get_state()) if can_seek(self._iterator) else None
        if before.read:
            self._last_read = StreamPosition(before.read + 1, state, before.first, before.first_state)
        else:
            checksum = checksum_of(list(batch._arrays().values()))
            self._last_read = StreamPosition(1, state, checksum, zlib.crc32(ascii(state).encode()))
        return batch, self._last_read

    def _release(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not self.stream._batches and hasattr(iterator, "close"):
            iterator.close()

    def close(self) -> None:
        """End the loader's workers. An iterator that cannot be made again is kept, with its unused batches."""
        if not self.stream._is_one_shot:
            self._release()
            self._unused.clear()
            self._follows_place = False
            self._example = None


def training_reader(stream: Stream) -> StreamReader:
    """Trainers that share a single iterator share its reader too, so that none skips what another has read ahead."""
    if not stream._is_one_shot:
        return StreamReader(stream, for_training=True)
    stream._reader = stream._reader or StreamReader(stream, for_training=True)
    return stream._reader


def second_reader(stream: Stream, *, for_training: bool = False) -> StreamReader:
    if isinstance(stream._batches, Iterator):
        raise DataError(
            "This needs a pass of its own over the training stream, which is a single iterator. Give fk.Stream the "
            "dataset or the function that makes it."
        )
    return StreamReader(stream, for_training=for_training)
