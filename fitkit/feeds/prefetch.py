"""A thread that reads batches ahead of the device."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

from fitkit.tracing.thread_settings import with_current_settings

_MOST_ITEMS = 2048
_SECONDS_PER_WAIT = 0.1

Item = TypeVar("Item")
IsCancelled: TypeAlias = Callable[[], bool]


class Prefetcher(Generic[Item]):
    """A bounded queue that a background thread fills, under the JAX settings of the thread that made the queue.

    Args:
        produce: Yields the items, in that thread. If it works for long without yielding, it should poll the function
            that it is given. Its exception is raised by `ready`, once the items before it have been dropped.
        size_of: Returns an item's size in bytes.
        most_bytes: The thread waits while the queue holds this much.
    """

    def __init__(
        self, produce: Callable[[IsCancelled], Iterator[Item]], size_of: Callable[[Item], int], most_bytes: int
    ) -> None:
        self._most_bytes = most_bytes
        self._size_of = size_of
        self._items: deque[tuple[Item, int]] = deque()
        self._bytes = 0
        self._is_cancelled = False
        self._has_ended = False
        self._error: BaseException | None = None
        self._changed = threading.Condition(threading.Lock())
        work = with_current_settings(self._work)
        self._thread = threading.Thread(target=work, args=(produce,), name="fitkit-prefetch", daemon=True)
        self._thread.start()

    def ready(self, most: int) -> list[Item] | None:
        """Return up to `most` items without removing them, or None at the end.

        If there is no item yet, this waits briefly, and may then return an empty list.
        """
        with self._changed:
            if not self._items and not self._has_ended:
                self._changed.wait(_SECONDS_PER_WAIT)
            if self._items or not self._has_ended:
                return [item for item, _ in itertools.islice(self._items, most)]
        if self._error is not None:
            raise self._error
        return None

    def drop(self, count: int) -> None:
        """Remove the first `count` items, which makes room for more."""
        with self._changed:
            for _ in range(count):
                _, size = self._items.popleft()
                self._bytes -= size
            self._changed.notify()

    def close(self) -> None:
        """End the thread. This waits for a read that is under way."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify()
        self._thread.join()

    def _work(self, produce: Callable[[IsCancelled], Iterator[Item]]) -> None:
        try:
            for item in produce(lambda: self._is_cancelled):
                size = self._size_of(item)
                with self._changed:
                    self._items.append((item, size))
                    self._bytes += size
                    self._changed.notify()
                    while self._is_full() and not self._is_cancelled:
                        self._changed.wait()
                    if self._is_cancelled:
                        return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()

    def _is_full(self) -> bool:
        # There is always room for a second item, so that reading overlaps with training however large a batch is.
        count = len(self._items)
        return count > 1 and (self._bytes >= self._most_bytes or count >= _MOST_ITEMS)
