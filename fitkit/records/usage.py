"""Speed and the machine's load, for displays and logs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_SECONDS_BETWEEN_SAMPLES = 0.25


@dataclass(frozen=True)
class Usage:
    """`rows_per_second` is that of this pass. `cpu_percent` counts 100 for each busy core. Memory is in bytes."""

    rows_per_second: float
    cpu_percent: float
    memory: int
    device_memory: int | None


class Meter:
    """Measures one pass."""

    def __init__(self, device_memory: Callable[[], int | None]) -> None:
        self._device_memory = device_memory
        self._began, self._cpu_began, self._rows = 0.0, 0.0, 0
        self._sampled_at = -_SECONDS_BETWEEN_SAMPLES

    def start(self) -> None:
        """Call before each dispatch. The first starts the clock, so compiling is left out."""
        if not self._began:
            self._began, self._cpu_began = time.perf_counter(), time.process_time()

    def add(self, rows: int) -> Callable[[], Usage]:
        """Note the time now, and return a function that reads the memory only if it is called."""
        self._rows += rows
        seconds = time.perf_counter() - self._began
        speed, cpu = self._rows / seconds, 100 * (time.process_time() - self._cpu_began) / seconds
        return lambda: Usage(speed, cpu, *self._memory())

    def _memory(self) -> tuple[int, int | None]:
        import psutil

        if (now := time.perf_counter()) - self._sampled_at >= _SECONDS_BETWEEN_SAMPLES:
            self._sampled_at, self._sample = now, (psutil.Process().memory_info().rss, self._device_memory())
        return self._sample
