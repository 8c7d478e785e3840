"""Arrays whose rows stay where they are until a batch needs them: memory maps, and sliding windows over a series."""

import math
import mmap
from typing import Any, NamedTuple

import numpy as np

# Windows that are smaller than this in all are copied like any array, since that is faster to train on.
_LEAST_BYTES_OF_WINDOWS = 1 << 24


class Selection(np.lib.mixins.NDArrayOperatorsMixin):
    """Some rows of an array that is read on demand, which stand in for an array without being read.

    Indexing such an array with a list of rows would copy them all. A selection reads its rows only when it is indexed
    itself, or used in any other way as an array is.
    """

    _array: np.ndarray
    _rows: np.ndarray

    def __init__(self, array: "np.ndarray | Selection", rows: np.ndarray) -> None:
        if isinstance(array, Selection):
            self._array = array._array
            self._rows = array._rows[rows]
        else:
            self._array = array
            self._rows = rows
        self.dtype = self._array.dtype
        self.shape = (len(rows), *self._array.shape[1:])
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.is_on_disk = is_on_disk(self._array)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        """Read the chosen rows, and then apply any indices of the other axes."""
        row_key, *other_keys = key if isinstance(key, tuple) else (key,)
        rows = self._rows[row_key]
        row_axes = [slice(None)] * rows.ndim
        return self._array[rows][(*row_axes, *other_keys)]

    def as_windows(self) -> "Windows | None":
        """Return the parts of these rows if they are sliding windows, and hold more values than their series."""
        whole = as_windows(self._array)
        return whole._replace(rows=self._rows) if whole and self.size > whole.series.size else None

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(output, Selection) for output in options.get("out", ())):
            raise TypeError("Selected rows cannot be changed in place. Copy them first, with np.array.")
        arrays = [np.asarray(value) if isinstance(value, Selection) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A Selection has no attribute {name!r}.")
        rows = np.asarray(self)
        rows.flags.writeable = False  # A method that works in place would change only this copy.
        return getattr(rows, name)

    def __repr__(self) -> str:
        origin = "a memory-mapped array" if self.is_on_disk else "sliding windows"
        return f"Selection({self.dtype}{list(self.shape)} of {origin})"


def sliding_windows(series: np.ndarray, length: int, stride: int) -> np.ndarray:
    """Return a read-only (windows, length, channels) view of a (time, channels) array."""
    return np.lib.stride_tricks.sliding_window_view(series, length, axis=0)[::stride].swapaxes(1, 2)


class Windows(NamedTuple):
    """Large sliding windows, taken apart. Work on their series reads each value once, and not once for each window.

    Attributes:
        series: The (time, channels) values that the windows show.
        length: The number of steps in a window.
        stride: The number of steps from one window to the next.
        rows: The numbers of the windows that a `Selection` has chosen, or None for all.
    """

    series: np.ndarray
    length: int
    stride: int
    rows: np.ndarray | None = None

    def over(self, series: np.ndarray) -> np.ndarray | Selection:
        """Return the same windows of another series, which has as many steps."""
        view = sliding_windows(series, self.length, self.stride)
        return view if self.rows is None else Selection(view, self.rows)

    def step_counts(self) -> np.ndarray:
        """Return, for each step of the series, the number of windows that it is in."""
        rows = np.arange((len(self.series) - self.length) // self.stride + 1) if self.rows is None else self.rows
        size = len(self.series) + 1
        starts = rows * self.stride
        return np.cumsum(np.bincount(starts, minlength=size) - np.bincount(starts + self.length, minlength=size))[:-1]


def as_windows(array: object) -> Windows | None:
    """Return the parts of large (rows, length, channels) windows of a series in memory, or None for any other array."""
    if isinstance(array, Selection):
        return array.as_windows()
    if not isinstance(array, np.ndarray) or array.ndim != 3 or not _has_overlapping_rows(array) or is_on_disk(array):
        return None
    rows, length, channels = array.shape
    bytes_per_row, bytes_per_step, _ = array.strides
    if not 0 < bytes_per_row <= length * bytes_per_step or bytes_per_row % bytes_per_step:
        return None
    stride = bytes_per_row // bytes_per_step
    shape = ((rows - 1) * stride + length, channels)
    return Windows(np.lib.stride_tricks.as_strided(array, shape, array.strides[1:], writeable=False), length, stride)


def take_columns(array: np.ndarray, order: list[int]) -> Any:
    """Return `array[..., order]`. Of large sliding windows, only the series beneath them is copied."""
    windows = as_windows(array)
    return windows.over(windows.series.take(order, axis=1)) if windows else array[..., order]


def is_on_disk(array: object) -> bool:
    """Return whether an array is a memory map, or a view or a `Selection` of one."""
    if isinstance(array, Selection):
        return array.is_on_disk
    owner = array
    while hasattr(owner, "__array_interface__"):  # `as_strided` puts an object of its own between view and base.
        owner = getattr(owner, "base", None)
    return isinstance(owner, mmap.mmap)


def is_read_on_demand(array: object) -> bool:
    """Return whether an array must never be copied whole, since the copy would take far more memory than it does."""
    return isinstance(array, Selection) or is_on_disk(array) or _has_overlapping_rows(array)


def _has_overlapping_rows(array: object) -> bool:
    """Return whether an array is a large view that shows its values many times, as `sliding_window_view` makes."""
    if not isinstance(array, np.ndarray) or array.nbytes < _LEAST_BYTES_OF_WINDOWS:
        return False
    low, high = np.lib.array_utils.byte_bounds(array)
    return 2 * (high - low) < array.nbytes
