"""Turning users' values into NumPy arrays that a compiled step reads without loss."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.trees import is_tree
from fitkit.data.frames import Columns, as_numbers, is_frame, values_of
from fitkit.data.memmap import Selection
from fitkit.errors import DataError, warn

_ELEMENTS_PER_BLOCK = 1 << 18
_ALIGNMENT = 64


def device_dtype(array: np.ndarray) -> np.dtype:
    """The type that the values have in a step: 32 bits at most, unless JAX's 64-bit mode is on."""
    dtype = np.dtype(np.float64) if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that the CPU device can use without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def take_rows(array: np.ndarray, indices: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Gather rows, whose indices must be valid, into aligned memory."""
    taken = aligned_empty((len(indices), *array.shape[1:]), dtype)
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype == dtype:
        np.take(array, indices, axis=0, out=taken, mode="clip")  # Other modes go through a copy.
    else:
        taken[:] = array[indices]
    return taken


def row_selection(chosen: Any, count: int) -> slice | np.ndarray:
    """A slice as it is; a number, a list of numbers or a mask as row numbers from 0."""
    if isinstance(chosen, tuple):
        raise IndexError(f"Only rows can be chosen, but got {chosen!r}. Index the arrays, such as .x, for columns.")
    if isinstance(chosen, slice):
        return chosen
    indices = np.atleast_1d(np.asarray(chosen))
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise IndexError(f"Rows are chosen by integers or a mask, not {indices.dtype}{indices.shape}.")
    return np.arange(count)[indices] if indices.size else slice(0)


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind == "U"


def as_array(name: str, value: Any, *, allow_text: bool = False) -> np.ndarray:
    """Convert without copying where possible. The first axis is the rows."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.ndim and value.size:
        return value
    if isinstance(value, Selection):
        return value  # type: ignore[return-value]
    if isinstance(value, Iterator):
        raise DataError(
            f"{name} is a {type(value).__name__}, which can be read only once, so a second epoch would be "
            "empty. Collect its rows into arrays first; or, if it gives batches, use fk.Stream."
        )
    if is_tree(value):
        raise DataError(
            f"{name} is a {type(value).__name__} of several values, but it must be one array. "
            "Join rows with np.stack, or features with np.concatenate."
        )
    if np.ma.is_masked(value):
        raise DataError(f"{name} has masked values. Fill them with .filled(value), or drop their rows.")
    if hasattr(value, "detach"):  # A torch tensor. NumPy has no bfloat16.
        value = value.detach().cpu().float() if "bfloat16" in str(value.dtype) else value.detach().cpu()
    if is_frame(value):
        value = values_of(name, value, allow_text=allow_text)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(f"The rows of {name} differ in shape. Pad or crop them to one shape.") from error
    if array.ndim == 0:
        fix = "Call .toarray() on it." if hasattr(value, "toarray") else "Pass an array or a list."
        raise DataError(f"{name} is a {type(value).__name__}, but it must have one entry per row. {fix}")
    if array.size == 0:
        missing = "no rows" if len(array) == 0 else "no values in a row"
        cause = " If it is from a file, that may have another separator: try sep=." if len(array) else ""
        raise DataError(f"{name} has {missing}: its shape is {array.shape}. Check the filter or split before.{cause}")
    if array.dtype.kind == "U" and isinstance(value, list | tuple):  # NumPy would turn a NaN among them into text.
        array = np.array(value, object)
    if array.dtype.kind in "OT":
        array = _from_objects(name, array, allow_text)
    elif array.dtype.kind == "S":
        array = np.char.decode(array)
    return array if (is_text(array) and allow_text) or _is_numeric(array.dtype) else _column_by_column(name, array)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating))


def _column_by_column(name: str, array: np.ndarray) -> np.ndarray:
    columns = enumerate(array.reshape(len(array), -1).T)
    numbers = [as_numbers(name, column, f", column {place}" * (array.ndim > 1)) for place, column in columns]
    return np.stack(numbers, 1).reshape(array.shape)


def _from_objects(name: str, array: np.ndarray, allow_text: bool) -> np.ndarray:
    values = array.ravel().tolist()
    if all(isinstance(value, np.ndarray | list) for value in values):  # A column whose cells are rows.
        return as_array(name, array.tolist(), allow_text=allow_text)
    has_text = allow_text and any(isinstance(value, str) for value in values)
    for index, value in enumerate(values):
        too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
        if too_large or (has_text and not isinstance(value, str)):
            problem = "is too large" if too_large else "is missing or of another kind than its neighbours"
            place = _place(np.unravel_index(index, array.shape))
            raise DataError(f"{name} has {value!r} at {place}, which {problem}. Replace it, or drop the row.")
    return np.array(values).reshape(array.shape) if has_text else _column_by_column(name, array)


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row, rows) in pieces, so that checks need little memory."""
    rows = max(1, _ELEMENTS_PER_BLOCK * len(array) // array.size)
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows]


def checksum_of(tree: Any) -> int:
    checksum = 0
    for array in jax.tree.leaves(tree):
        for _, block in blocks(array) if array.ndim and array.size else [(0, array)]:
            checksum = zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def find_first(
    array: Any, is_bad: Callable[[np.ndarray], np.ndarray], columns: Columns | None = None
) -> tuple[Any, str] | None:
    """Return the first offending value and its place in words."""
    for start, block in blocks(array):
        if (bad := is_bad(block)).any():
            index = np.unravel_index(bad.argmax(), bad.shape)
            return block[index].tolist(), _place((start + index[0], *index[1:]), columns)
    return None


def _place(index: tuple[Any, ...], columns: Columns | None = None) -> str:
    row, *rest = map(int, index)
    if not rest:
        return f"row {row}"
    return (
        f"row {row}, column {repr(columns[rest[0]]) if columns else rest[0]}"
        if len(rest) == 1
        else f"row {row}, position {tuple(rest)}"
    )


def check_values(name: str, array: np.ndarray, *, allow_nan: bool, columns: Columns | None = None) -> None:
    """Refuse what is not finite, or would change in the step's narrower type."""
    if array.dtype.kind in "bU":
        return
    dtype = device_dtype(array)
    narrowed = dtype.itemsize < array.dtype.itemsize
    if array.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if narrowed and (found := find_first(array, lambda v: (v < limits.min) | (v > limits.max), columns)):
            raise DataError(
                f"{name} has {found[0]} at {found[1]}, which does not fit 32 bits ({limits.min} to "
                f"{limits.max}). Renumber ids from 0, subtract an offset, or turn on jax_enable_x64."
            )
        return
    if not allow_nan and (found := find_first(array, lambda v: ~np.isfinite(v), columns)):
        cause = _why_missing(np.asarray(array)) if columns or array.ndim == 1 else ""
        value = "NaN" if found[0] != found[0] else f"an infinite value ({found[0]})"
        raise DataError(
            f"{name} has {value} at {found[1]}. {cause}Fill the missing value in, or drop the row. "
            "If the model or loss handles such values, pass allow_nan=True."
        )
    if narrowed and array.dtype.kind == "f" and isinstance(array, np.ndarray):
        _check_narrowing(name, array, dtype)


def _why_missing(table: np.ndarray) -> str:
    if len(table) > 1 and np.isnan(table).all(0).any():
        return "A whole column is empty, as after a separator at the end of each line: read it with index_col=False. "
    has_empty_row = table.ndim > 1 and np.isnan(table).all(1).any()
    return "A whole row is empty, as from a blank line or a note in the file. " if has_empty_row else ""


def check_weights(weights: np.ndarray | None) -> None:
    if weights is not None and (found := find_first(weights, lambda w: ~((w >= 0) & (w <= np.float32(1e30))))):
        raise DataError(f"weights has {found[0]} at {found[1]}, but a weight must be from 0 to 1e30.")


def _check_narrowing(name: str, array: np.ndarray, dtype: np.dtype) -> None:
    low, high = np.fmin.reduce(array, axis=0), np.fmax.reduce(array, axis=0)
    size, largest = np.maximum(abs(low), abs(high)), float(np.finfo(dtype).max)
    if np.any(size > largest) and (found := find_first(array, lambda v: np.isfinite(v) & (abs(v) > largest))):
        raise DataError(f"{name} has {found[0]} at {found[1]}, which is infinite in {dtype}. Rescale it.")
    with np.errstate(invalid="ignore"):
        spread = high - low
        # Under about a hundred distinct values are left; a spread of mere float64 noise is a constant.
        blurred = (spread > size * 1e-13) & (spread < size * np.finfo(dtype).eps * 100)
    if np.any(blurred):
        index = np.unravel_index(np.argmax(blurred), np.shape(blurred))
        column = f" in column {', '.join(map(str, index))}" if index else ""
        warn(
            f"{name} runs from {low[index]} to {high[index]}{column}, and {dtype} lacks the precision to tell "
            "such values apart. Subtract their mean first."
        )
