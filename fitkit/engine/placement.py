"""Getting rows to the device."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import aligned_empty, device_dtype, is_aligned, take_rows
from fitkit.data.mapped import is_on_disk
from fitkit.engine.recipe import Rows

_RESIDENT_SHARE = 0.25
_LEAST_BYTES_TO_SHARE = 1 << 24


def specs_for(rows: Rows, count: int) -> Rows:
    return jax.tree.map(lambda array: _spec(array, count), rows)


def _spec(array: np.ndarray, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *array.shape[1:]), device_dtype(array))


def bytes_of(specs: Any) -> int:
    return sum(spec.size * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def device_memory() -> int:
    """In bytes. The CPU's is the machine's, or the container's if that is less."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 33]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)


def device_memory_in_use() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use")


def gather(rows: Rows, indices: np.ndarray) -> Rows:
    """One batch, read on the host."""
    return jax.tree.map(lambda array: take_rows(array, indices, device_dtype(array)), rows)


class Resident:
    """A whole split on the device, from which a call gathers by index.

    An array that is copied has its length rounded up, so that sets of nearly one size, such as folds, share a
    program. The spare rows are never read.
    """

    def __init__(self, rows: Rows) -> None:
        count = len(jax.tree.leaves(rows)[0])
        grain = max(64, 1 << max(0, count.bit_length() - 4))
        self._rows, self._placed = rows, None
        self.specs = jax.tree.map(lambda a: _spec(a, count if _can_share(a) else -(-count // grain) * grain), rows)

    def placed(self) -> Rows:
        if self._placed is None:
            self._placed = jax.tree.map(self._place, self._rows, self.specs)
        assert self._placed is not None
        return self._placed

    def forget(self) -> None:
        """The rows were changed on the host."""
        self._placed = None

    @staticmethod
    def _place(array: np.ndarray, spec: Any) -> jax.Array:
        if _can_share(array):
            return jax.device_put(array)
        padded = aligned_empty(spec.shape, spec.dtype)
        padded[: len(array)] = array
        return jax.device_put(padded)


def _can_share(array: np.ndarray) -> bool:
    return array.nbytes >= _LEAST_BYTES_TO_SHARE and is_aligned(array) and array.dtype == device_dtype(array)


def fits_on_the_device(rows: Rows) -> bool:
    arrays = jax.tree.leaves(rows)
    is_small = bytes_of(specs_for(rows, len(arrays[0]))) <= _RESIDENT_SHARE * device_memory()
    return is_small and not any(map(is_on_disk, arrays))
