"""Reading a stream's passes, and finding a place in one again."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fitkit.data.arrays import checksum_of
from fitkit.data.dataset import Dataset, parts_of
from fitkit.data.stream import Stream, can_seek
from fitkit.errors import DataError, warn
from fitkit.trees import map_leaves

_END = object()


class Place(NamedTuple):
    """After `read` batches of an iterator, whose `state` that was, and whose first batch had the checksum `first`."""

    read: int
    state: Any
    first: int


class Reader:
    """With `goes_on`, a stream that has `steps_per_epoch` is read on from epoch to epoch."""

    def __init__(self, stream: Stream, *, goes_on: bool = False) -> None:
        self.stream = stream
        self._goes_on = (goes_on or stream._is_one_shot) and stream._limit is not None and not stream._takes_epoch
        self._iterator: Any = None
        self._epoch, self._read, self._first = 0, 0, 0
        self._peeked: tuple[Dataset, Place] | None = None
        self._example: Dataset | None = None
        self.place: Place | None = None  # Of the last batch that was used, which prefetching has long passed.
        self.is_restored = False

    def peek(self, epoch: int) -> Dataset:
        """The first batch. The pass keeps it, so that looking changes no loader's order."""
        if self._example is None:
            self._restart(epoch)
            if (peeked := self._next()) is None:
                raise DataError("The stream gives no batch. Check its filters, and that it can be iterated again.")
            self._peeked, self._example = peeked, peeked[0]
            held = self._example
            held._x, held._y, held._weights = (map_leaves(np.array, part) for part in (held.x, held.y, held.weights))
        return self._example

    def batches(
        self, epoch: int, done: int, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Dataset, Place]]:
        """The rest of an epoch, of which `done` batches were used."""
        limit = self.stream._limit
        self._seek(epoch, self.place if done or self._goes_on else None, is_cancelled)
        for number in itertools.count(done) if limit is None else range(done, limit):
            if (item := self._next()) is None and limit and self._goes_on and self._read >= limit:
                self._restart(epoch)
                item = self._next()
            if item is None:
                if limit or not number:
                    raise DataError(
                        f"The stream ended after {number} batches of epoch {epoch}, but {limit or 'some'} were "
                        "expected. Lower steps_per_epoch, or make sure that it can be iterated again."
                    )
                return
            yield item

    def _seek(self, epoch: int, place: Place | None, is_cancelled: Callable[[], bool]) -> None:
        wanted, is_current = place.read if place else 0, self._epoch == epoch or not self.stream._takes_epoch
        position = 0 if self._peeked else self._read
        if self._iterator is None or not is_current or (position > wanted and not self.stream._is_one_shot):
            self._restart(epoch)
            position = 0
        if self.is_restored and self.place and (place or not self.stream._takes_epoch):
            self._peeked = self._peeked or self._next()
            if self._first != self.place.first and not (place and place.state is not None):
                warn(
                    "The stream gives other batches than before the restart, so the run goes on, but not to the same "
                    "bits. Make its order depend on the epoch alone: fk.Stream(lambda epoch: ...)."
                )
        self.is_restored = False
        if place and place.state is not None and position != wanted:
            self._iterator.set_state(place.state)
            self._peeked, self._read, self._first = None, wanted, place.first
        elif position < wanted:
            self._peeked = None
            while self._read < wanted and not is_cancelled():
                if next(self._iterator, _END) is _END:
                    raise DataError(f"The stream ended after {self._read} batches, but it had {wanted} before.")
                self._read += 1
            self._first = place.first if place else 0

    def _restart(self, epoch: int) -> None:
        self._release()
        self._iterator, self._epoch, self._read, self._peeked = self.stream._open(epoch), epoch, 0, None

    def _next(self) -> tuple[Dataset, Place] | None:
        if self._peeked:
            peeked, self._peeked = self._peeked, None
            return peeked
        try:
            if (item := next(self._iterator, _END)) is _END:
                return None
            batch = Dataset._of_batch(*parts_of(item))
        except Exception as error:
            error.add_note(f"Raised while reading batch {self._read + 1} of the stream.")
            raise
        self._read += 1
        if self._read == 1:
            self._first = checksum_of(list(batch._arrays().values()))
        state = copy.deepcopy(self._iterator.get_state()) if can_seek(self._iterator) else None
        return batch, Place(self._read, state, self._first)

    def _release(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not self.stream._batches and hasattr(iterator, "close"):
            iterator.close()

    def close(self) -> None:
        """End the loader's workers. An iterator that cannot be made again is kept."""
        if not self.stream._is_one_shot:
            self._release()
            self._peeked = self._example = None


def second_reader(stream: Stream) -> Reader:
    if isinstance(stream._batches, Iterator):
        raise DataError(
            "This needs a pass of its own over the training stream, which is a single iterator. Give fk.Stream the "
            "dataset or the function that makes it."
        )
    return Reader(stream)
