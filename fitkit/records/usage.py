"""A run's speed and the machine's load, for displays and logs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_SECONDS_BETWEEN_SAMPLES = 0.25


@dataclass(frozen=True)
class Usage:
    """The speed and the load during one pass over a split.

    Attributes:
        rows_per_second: The mean speed of the pass so far.
        cpu_percent: The mean CPU load of this process during the pass. Each busy core counts 100.
        memory: The resident memory of this process, in bytes.
        device_memory: The memory in use on the devices, in bytes, or None if they do not tell.
    """

    rows_per_second: float
    cpu_percent: float
    memory: int
    device_memory: int | None


class Meter:
    """Measures the `Usage` of one pass over a split. `device_memory` returns the bytes in use on the devices."""

    def __init__(self, device_memory: Callable[[], int | None]) -> None:
        self._read_device_memory = device_memory
        self._start_time = 0.0
        self._start_cpu_time = 0.0
        self._rows = 0
        self._sample_time = -_SECONDS_BETWEEN_SAMPLES
        self._memory = 0
        self._device_memory: int | None = None

    def start(self) -> None:
        """Start the clock, unless it is running. Call this just before each dispatch, so that compiling is left out."""
        if not self._start_time:
            self._start_time = time.perf_counter()
            self._start_cpu_time = time.process_time()

    def add(self, rows: int) -> Callable[[], Usage]:
        """Count `rows` more as done now, and return a function that gives the usage.

        Reading the memory is slow, so that waits until the function is called.
        """
        self._rows += rows
        seconds = time.perf_counter() - self._start_time
        rows_per_second = self._rows / seconds
        cpu_percent = 100 * (time.process_time() - self._start_cpu_time) / seconds

        def read_usage() -> Usage:
            self._sample_memory_if_stale()
            return Usage(rows_per_second, cpu_percent, self._memory, self._device_memory)

        return read_usage

    def _sample_memory_if_stale(self) -> None:
        import psutil

        now = time.perf_counter()
        if now - self._sample_time >= _SECONDS_BETWEEN_SAMPLES:
            self._memory = psutil.Process().memory_info().rss
            self._device_memory = self._read_device_memory()
            self._sample_time = now
