"""A thread that reads batches ahead of the device."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_MOST_BYTES = 1 << 25
_MOST_ITEMS = 2048
_SECONDS_PER_WAIT = 0.1

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """`produce(is_cancelled)` yields (item, its size in bytes). Its exception is raised after the items before it."""

    def __init__(self, produce: Callable[[Callable[[], bool]], Iterator[tuple[Item, int]]]) -> None:
        self._items: deque[tuple[Item, int]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._bytes, self._is_cancelled, self._has_ended = 0, False, False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(produce,), name="fitkit-prefetch", daemon=True)
        self._thread.start()

    def _work(self, produce: Any) -> None:
        try:
            for item, size in produce(lambda: self._is_cancelled):
                with self._changed:
                    self._items.append((item, size))
                    self._bytes += size
                    self._changed.notify()
                    while not self._is_cancelled and len(self._items) > 1 and self._is_full():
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
        return self._bytes >= _MOST_BYTES or len(self._items) >= _MOST_ITEMS

    def ready(self, most: int) -> list[Item] | None:
        """The first items, which stay. It waits briefly, and returns none if there is none yet, or None at the end."""
        with self._changed:
            if not self._items and not self._has_ended:
                self._changed.wait(_SECONDS_PER_WAIT)
            if self._items or not self._has_ended:
                return [item for (item, _), _ in zip(self._items, range(most), strict=False)]
        if self._error is not None:
            raise self._error
        return None

    def drop(self, count: int) -> None:
        with self._changed:
            self._bytes -= sum(self._items.popleft()[1] for _ in range(count))
            self._changed.notify()

    def close(self) -> None:
        """It waits for a read that is under way."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify()
        self._thread.join()
