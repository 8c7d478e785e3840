"""Getting rows to the device."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import aligned_empty, device_dtype, is_aligned, take_rows
from fitkit.data.batch import Rows
from fitkit.data.memmap import is_on_disk
from fitkit.losses.sums import count_of
from fitkit.parallel.devices import Devices

_RESIDENT_SHARE = 0.25
_LEAST_BYTES_TO_SHARE = 1 << 24


def specs_for(rows: Rows, count: int) -> Rows:
    return jax.tree.map(lambda array: _spec(array, count), rows)


def _spec(array: np.ndarray, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *array.shape[1:]), device_dtype(array))


def bytes_of(specs: Any) -> int:
    return sum(spec.size * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def device_memory(devices: Devices) -> int:
    """Of each, in bytes. CPU devices share the machine's, or the container's if that is less."""
    if limit := (devices.local[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 33]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits) // len(devices.local)


def gather(rows: Rows, indices: np.ndarray) -> Rows:
    """One batch, read on the host."""
    return jax.tree.map(lambda array: take_rows(array, indices, device_dtype(array)), rows)


class Resident:
    """A whole split on every device, from which a call gathers by index.

    An array that is copied has its length rounded up, so that sets of nearly one size, such as folds, share a
    program. The spare rows are never read.
    """

    def __init__(self, rows: Rows, devices: Devices) -> None:
        count = count_of(rows)
        grain = max(64, 1 << max(0, count.bit_length() - 4))
        self._rows, self.devices, self._placed = rows, devices, None
        self.specs = jax.tree.map(lambda a: _spec(a, count if _can_share(a) else -(-count // grain) * grain), rows)

    def placed(self) -> Rows:
        if self._placed is None:
            self._placed = jax.tree.map(self._place, self._rows, self.specs)
        assert self._placed is not None
        return self._placed

    def forget(self) -> None:
        """The rows were changed on the host."""
        self._placed = None

    def _place(self, array: np.ndarray, spec: Any) -> jax.Array:
        if not _can_share(array):
            padded = aligned_empty(spec.shape, spec.dtype)
            padded[: len(array)] = array
            array = padded
        return jax.device_put(array, self.devices.sharding())


def _can_share(array: np.ndarray) -> bool:
    return array.nbytes >= _LEAST_BYTES_TO_SHARE and is_aligned(array) and array.dtype == device_dtype(array)


def can_stay_on(devices: Devices, rows: Rows) -> bool:
    """Not with several processes, each of which is to read its share only."""
    arrays = jax.tree.leaves(rows)
    is_small = bytes_of(specs_for(rows, len(arrays[0]))) <= _RESIDENT_SHARE * device_memory(devices)
    return is_small and devices.team.is_alone and not any(map(is_on_disk, arrays))
