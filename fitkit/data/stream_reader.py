"""Reading a stream epoch by epoch, and going back to a position in it after a stop, a rollback or a resume."""

import copy
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fitkit.base.lists import has_lists, preferring_trees
from fitkit.base.trees import PyTree
from fitkit.data.arrays import checksum_of
from fitkit.data.dataset import Dataset, arrays_of, copy_arrays_in_place, unchecked_batch
from fitkit.data.loader_protocols import is_collated
from fitkit.data.sets.sizes import TUPLE_ADVICE, may_be_sets
from fitkit.data.source_dataset import split_item
from fitkit.data.stream import Stream, allows_nan, can_seek, is_per_process, loader_of
from fitkit.errors import DataError, warn

_END = object()
# A loader's length may be an estimate. One that gives this many times as many batches probably never ends.
_ENDLESS_FACTOR = 10


class StreamPosition(NamedTuple):
    """The position just after one of an iterator's batches. Checkpoints store the fields in this order.

    Attributes:
        batches_read: How many batches the iterator had given.
        state: What its `get_state` returned, if it has that method.
        first_batch_checksum: The checksum of its first batch.
        first_state_checksum: The checksum of its state after that batch.
        opening_epoch: The epoch in which the iterator was made, if it outlasts epochs and its batches depend on that.
    """

    batches_read: int
    state: object
    first_batch_checksum: int
    first_state_checksum: int | None = None
    opening_epoch: int | None = None


_START = StreamPosition(batches_read=0, state=None, first_batch_checksum=0)


class StreamReader:
    """Reads a stream, epoch by epoch.

    Prefetching runs far ahead of training. So a reader `for_training` keeps each batch until `mark_trained` has
    passed it, and gives it again after a stop or a rollback. If the stream has `steps_per_epoch`, such a reader also
    goes on from one epoch into the next.

    Attributes:
        stream: The stream that is read.
        position: The position after the last batch that was trained on, or None before the first.
        allow_nan: Whether the batches may hold NaN and infinity.
        per_process: Whether each process reads its own share of the data.
        is_single_iterator: Whether the stream is one iterator, so that a second reader would disturb this one.
    """

    def __init__(self, stream: Stream, *, for_training: bool = False) -> None:
        loader = loader_of(stream)
        self.stream = stream
        self.position: StreamPosition | None = None
        self.allow_nan = allows_nan(stream)
        self.per_process = is_per_process(stream)
        self.is_single_iterator = loader.is_iterator

        self._loader = loader
        self._for_training = for_training
        can_span_epochs = loader.batch_limit is not None and not loader.takes_epoch
        self._spans_epochs = can_span_epochs and (for_training or loader.is_one_shot)
        self._hooks = loader.new_hooks()
        self._first_batch: Dataset | None = None
        # Whether a batch has had a list of several arrays. The lengths in a later, shorter one may leave that open.
        self._has_seen_lists = False

        # The open pass. Its iterator is the user's, and may have `get_state`, `set_state` and `close`.
        self._iterator: Any = None
        self._iterator_epoch = 0
        self._length: int | None = None
        self._iterator_position = _START
        # The batches that were taken from the iterator but not used yet, each with the position after it.
        self._pending: deque[tuple[Dataset, StreamPosition]] = deque()
        # Whether the pending batches, and then the iterator, go on from `position`.
        self._is_at_position = False
        # What the iterator raised, perhaps while reading ahead for a fit that ended before it came to that batch.
        self._failure: Exception | None = None

    def peek(self, epoch: int) -> Dataset:
        """Return the first batch. It stays pending, so that looking at it does not change a loader's order."""
        if self._first_batch is None:
            self._restart(epoch)
            first = self._read()
            if first is None:
                raise DataError("The stream gives no batch. Check its filters, and that it can be iterated again.")
            self._pending.append(first)
            self._first_batch, _ = first
        return self._first_batch

    def batches(
        self, epoch: int, done: int, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Dataset, StreamPosition]]:
        """Yield the rest of an epoch, of which `done` batches were used, each batch with the position after it.

        Finding the position may mean skipping many batches. That ends early once `is_cancelled` returns True.
        """
        if not done and not self._spans_epochs:
            self._seek(epoch, None, is_cancelled)
        elif not self._is_at_position:
            self._seek(_opening_epoch(self.position, epoch), self.position, is_cancelled)
        self._begin_epoch(epoch)
        read_ahead = deque(self._pending)
        if not self._for_training:
            self._pending.clear()

        limit = self._loader.batch_limit
        numbers = itertools.count(done) if limit is None else range(done, limit)
        for number in numbers:
            item = read_ahead.popleft() if read_ahead else self._read_next(epoch)
            if item is not None:
                self._warn_if_endless(number)
                yield item
            elif limit is None and number > 0:
                return
            else:
                raise DataError(
                    f"The stream ended after {number} batches of epoch {epoch}, but {limit or 'some'} were "
                    "expected. Lower steps_per_epoch, or make sure that it can be iterated again."
                )

    def mark_trained(self, position: StreamPosition | None) -> None:
        """Let go of the batches up to a position that `batches` has yielded. The next pass goes on after them."""
        if position is None:
            return
        while self.position is not position:
            _, self.position = self._pending.popleft()

    def end_epoch(self) -> None:
        """Tell the loader that its epoch is over. Reading ahead must have ended."""
        self._hooks.end()

    def restore(self, position: StreamPosition | None, epoch: int) -> None:
        """Go on from a checkpoint's position, which lies in `epoch`, and warn if the stream has changed since."""
        self.position = position
        self._is_at_position = False
        if position is None:
            return
        epoch = _opening_epoch(position, epoch)
        if self._hooks.has_ended(epoch):  # That epoch's first batch cannot be had again, to compare it.
            return
        if self._is_in_other_epoch(epoch):
            self._restart(epoch)
            if (first := self._read()) is not None:
                self._pending.append(first)

        # An iterator that began in another state is random on purpose, and `set_state` will bring it back.
        current = self._iterator_position
        is_comparable = position.state is None or position.first_state_checksum == current.first_state_checksum
        if is_comparable and position.first_batch_checksum != current.first_batch_checksum:
            warn(
                "The stream gives other batches than before the restart, so the run goes on, but not to the same "
                "bits. If its data has changed, undo that or start anew. If it shuffles, make its order depend on "
                "the epoch alone: fk.Stream(lambda epoch: ...)."
            )

    def close(self) -> None:
        """End the loader's workers. A one-shot iterator cannot be made again, so it and its batches are kept."""
        self._failure = None
        if self._loader.is_one_shot:
            return
        self._close_iterator()
        self._pending.clear()
        self._is_at_position = False
        self._first_batch = None
        if not self._for_training:
            self.end_epoch()

    def _begin_epoch(self, epoch: int) -> None:
        """Tell the loader that an epoch begins, unless it knows. To the loader, each evaluation is an epoch."""
        if self._for_training:
            self._hooks.advance_to(epoch)
        else:
            self._hooks.begin()

    def _warn_if_endless(self, batches_given: int) -> None:
        if self._loader.batch_limit is None and self._length and batches_given == _ENDLESS_FACTOR * self._length:
            warn(
                f"The stream's length is {self._length}, but it has given {batches_given} batches in one epoch and "
                f"goes on. If it is endless, pass steps_per_epoch={self._length}. Otherwise correct its __len__."
            )

    def _is_in_other_epoch(self, epoch: int) -> bool:
        """Return whether the open pass has other batches than a pass for `epoch` would have."""
        depends_on_epoch = self._loader.takes_epoch or self._hooks.exist
        return depends_on_epoch and self._iterator_epoch != epoch

    def _seek(self, epoch: int, position: StreamPosition | None, is_cancelled: Callable[[], bool]) -> None:
        """Make the batch after `position` the next one. None stands for the start of the epoch."""
        target = position or _START
        must_rewind = self._batches_used() > target.batches_read and not self._loader.is_one_shot
        if self._iterator is None or self._is_in_other_epoch(epoch) or must_rewind:
            self._restart(epoch)
        while self._pending and self._batches_used() < target.batches_read:
            self._pending.popleft()

        if target.state is not None:
            self._iterator.set_state(target.state)
            self._pending.clear()
            self._iterator_position = target
        for skipped in range(self._iterator_position.batches_read, target.batches_read):
            if is_cancelled():
                return
            if next(self._iterator, _END) is _END:
                raise DataError(f"The stream ended after {skipped} batches, but it had {target.batches_read} before.")
            self._iterator_position = target._replace(batches_read=skipped + 1)
        self._is_at_position = True

    def _batches_used(self) -> int:
        """Return how many batches of its pass come before the next one that this reader would give."""
        if not self._pending:
            return self._iterator_position.batches_read
        _, position = self._pending[0]
        return position.batches_read - 1

    def _restart(self, epoch: int) -> None:
        """Forget the pending batches, and start a new pass."""
        self._pending.clear()
        self._is_at_position = False
        self._open_iterator(epoch)

    def _open_iterator(self, epoch: int) -> None:
        self._close_iterator()
        self._begin_epoch(epoch)
        self._hooks.set_epoch(epoch)
        self._failure = None
        self._iterator = self._loader.open(epoch)
        self._length = self.stream.steps_per_epoch
        self._iterator_epoch = epoch
        self._iterator_position = _START

    def _close_iterator(self) -> None:
        iterator = self._iterator
        self._iterator = None
        is_users_own = iterator is self._loader.batches
        if not is_users_own and hasattr(iterator, "close"):
            iterator.close()

    def _read_next(self, epoch: int) -> tuple[Dataset, StreamPosition] | None:
        """Read the next batch of an epoch. A stream that spans epochs starts a new pass when it ends."""
        item = self._read()
        if item is None and self._spans_epochs:
            # A pass that is shorter than one epoch is an error, which `batches` reports.
            has_filled_an_epoch = self._iterator_position.batches_read >= (self._loader.batch_limit or 0)
            if has_filled_an_epoch:
                self._open_iterator(epoch)
                item = self._read()
        if item is not None and self._for_training:
            self._pending.append(item)
        return item

    def _read(self) -> tuple[Dataset, StreamPosition] | None:
        """Return the iterator's next batch with the position after it, or None at the end of the pass."""
        if self._failure is not None:
            raise self._failure
        previous = self._iterator_position
        item = None
        try:
            item = next(self._iterator, _END)
            if item is _END:
                return None
            batch = self._as_batch(item)
        except Exception as error:
            error.add_note(f"Raised while reading batch {previous.batches_read + 1} of the stream.")
            if may_be_sets(item):
                error.add_note(TUPLE_ADVICE)
            self._failure = error
            raise
        copy_arrays_in_place(batch)  # A loader may reuse its arrays for the next batch.

        state = copy.deepcopy(self._iterator.get_state()) if can_seek(self._iterator) else None
        if previous.batches_read:
            batch_checksum = previous.first_batch_checksum
            state_checksum = previous.first_state_checksum
        else:
            batch_checksum = checksum_of(list(arrays_of(batch).values()))
            state_checksum = zlib.crc32(ascii(state).encode())
        opening_epoch = self._iterator_epoch if self._spans_epochs and self._hooks.exist else None
        count = previous.batches_read + 1
        self._iterator_position = StreamPosition(count, state, batch_checksum, state_checksum, opening_epoch)
        return batch, self._iterator_position

    def _as_batch(self, item: PyTree) -> Dataset:
        x, y, weights = split_item(item)
        if self._has_seen_lists or is_collated(self._loader.batches, item):
            x = preferring_trees(x)
            y = preferring_trees(y)
        batch = unchecked_batch(x, y, weights, allow_any_sizes=True)
        if not self._iterator_position.batches_read:
            self._has_seen_lists |= has_lists(batch.x) or has_lists(batch.y)
        return batch


def _opening_epoch(position: StreamPosition | None, epoch: int) -> int:
    """Return the epoch for which to open the pass that has a position in it. The position itself lies in `epoch`."""
    return epoch if position is None or position.opening_epoch is None else position.opening_epoch


def training_reader(stream: Stream) -> StreamReader:
    """Return a reader for a trainer.

    Trainers that share a one-shot iterator share its reader too, so that none skips what another has read ahead.
    """
    loader = loader_of(stream)
    if not loader.is_one_shot:
        return StreamReader(stream, for_training=True)
    if loader.shared_reader is None:
        loader.shared_reader = StreamReader(stream, for_training=True)
    return loader.shared_reader


def second_reader(stream: Stream, *, for_training: bool = False) -> StreamReader:
    """Return a reader for an extra pass over the training stream, which leaves the trainer's reader where it is."""
    if loader_of(stream).is_iterator:
        raise DataError(
            "This needs a pass of its own over the training stream, which is a single iterator. Give fk.Stream the "
            "dataset or the function that makes it."
        )
    return StreamReader(stream, for_training=for_training)
