"""Arrays whose shape and dtype are known before their values are read, so that a load can be checked first."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fitkit.base.trees import Leaf
from fitkit.errors import CheckpointError
from fitkit.parallel.arrays import is_key, to_host

_BLOCK_BYTES = 2**20
# JAX's CPU device takes over a buffer that begins at a multiple of this, and copies any other.
_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredArray:
    """An array in a file or in a user's mapping.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        fill: `fill(out, first_row)` writes the rows from `first_row` on into `out`, which may be any view.
        is_reversed: Whether it is a view of another array with the axes in reverse order, as `.T` gives.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[np.ndarray, int], None]
    is_reversed: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, dtype: DTypeLike | None = None) -> np.ndarray:
        """Return the values in a new array that nothing else refers to, in their own dtype or in another."""
        wanted = self.dtype if dtype is None else np.dtype(dtype)
        size = math.prod(self.shape) * wanted.itemsize
        buffer = np.empty(size + _ALIGNMENT, np.uint8)
        start = -buffer.ctypes.data % _ALIGNMENT
        out = buffer[start : start + size].view(wanted).reshape(self.shape)
        self.fill(out, 0)
        return out

    def pieces(self) -> Iterator[bytes]:
        """Yield the bytes of the values, a few rows at a time."""
        if not self.shape:
            yield self.read().tobytes()
            return
        count = max(1, _BLOCK_BYTES * self.shape[0] // max(1, self.nbytes))
        for start in range(0, self.shape[0], count):
            block = np.empty((min(count, self.shape[0] - start), *self.shape[1:]), self.dtype)
            self.fill(block, start)
            yield block.tobytes()


def in_file(path: Path, seen: os.stat_result, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> StoredArray:
    """Return the array whose bytes begin at `offset`. `seen` is the state of the file when its header was read."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def fill(out: np.ndarray, first_row: int) -> None:
        # Reading by blocks, with no memory map, keeps the file's pages out of this process's memory.
        with path.open("rb") as file:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
                raise CheckpointError(f"{path} was changed while it was being loaded. Load it again.", path)
            file.seek(offset + first_row * row_bytes)
            for _, block in _blocks(out):
                block[...] = np.frombuffer(file.read(len(block) * row_bytes), dtype).reshape(block.shape)

    return StoredArray(shape, dtype, fill)


def in_memory(value: Leaf) -> StoredArray:
    """Return a view of a number, or of an array of NumPy, JAX or PyTorch. A random key is taken as its raw data."""
    if hasattr(value, "detach"):
        return _from_torch(value.detach())
    if is_key(value):
        value = jax.random.key_data(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)

    def fill(out: np.ndarray, first_row: int) -> None:
        is_spread = isinstance(array, jax.Array) and not array.is_fully_addressable
        values = to_host(array) if is_spread else np.asarray(array)
        out[...] = values[first_row : first_row + len(out)] if out.ndim else values

    is_reversed = isinstance(array, np.ndarray) and array.base is not None and array.flags.fnc
    return StoredArray(array.shape, array.dtype, fill, is_reversed)


def _from_torch(tensor: Leaf) -> StoredArray:
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    is_narrow_float = tensor.is_floating_point() and dtype.itemsize < 4

    def fill(out: np.ndarray, first_row: int) -> None:
        rows = tensor if tensor.ndim else tensor[None]
        for start, block in _blocks(out):
            part = rows[first_row + start : first_row + start + len(block)].cpu()
            # PyTorch hands no bfloat16 or float8 to NumPy. float32 holds each of their values exactly.
            block[...] = (part.float() if is_narrow_float else part).numpy()

    is_reversed = not tensor.is_contiguous() and tensor.permute(*reversed(range(tensor.ndim))).is_contiguous()
    return StoredArray(tuple(tensor.shape), dtype, fill, is_reversed)


def _blocks(array: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return views of an array's consecutive rows, each with the index of its first. A scalar counts as one row."""
    rows = array if array.ndim else array[None]
    count = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
    return [(start, rows[start : start + count]) for start in range(0, len(rows), count)]
