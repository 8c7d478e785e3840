"""The arrays of a jaxpr, as the graph holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.tracing.jaxpr import ArrayType

# The name of the one size that is not known until the graph runs.
ROWS = "rows"

# The length of an axis: a number, or one of JAX's symbolic expressions of the number of rows.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """An array whose broadcasting is put off until an operator needs it, which an element-wise one does not.

    Attributes:
        source: The name of a value in the graph, which has the `working_dtype`, or else a constant.
        shape: The array's shape in JAX.
        dtype: The array's dtype in JAX.
        compact_shape: The shape of `source`, which broadcasts to `shape`.
    """

    source: str | np.ndarray
    shape: Shape
    dtype: np.dtype
    compact_shape: Shape

    @staticmethod
    def of(source: str | np.ndarray, like: ArrayType) -> "Value":
        """Return the value of a source that has the whole shape of `like`."""
        return Value(source, tuple(like.shape), like.dtype, tuple(like.shape))

    @staticmethod
    def named(name: str, shape: Sequence[Size], dtype: Any) -> "Value":
        """Return the value that has this name in the graph."""
        return Value(name, tuple(shape), np.dtype(dtype), tuple(shape))

    @staticmethod
    def constant(array: Any, dtype: Any = None) -> "Value":
        """Return the value of a number or an array."""
        array = np.asarray(array, dtype)
        return Value.of(array, array)

    @staticmethod
    def zeros(shape: Sequence[Size], dtype: Any) -> "Value":
        """Return an array of zeros."""
        return Value(np.zeros((), dtype), tuple(shape), np.dtype(dtype), ())

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        """Whether it holds floating-point numbers."""
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def array(self) -> np.ndarray | None:
        """The whole array, if it is a constant whose shape does not depend on the number of rows."""
        if isinstance(self.source, str) or not is_static(self.shape):
            return None
        return np.broadcast_to(self.source, self.shape)

    @property
    def number(self) -> Any:
        """The number that fills the array, if it is a constant that has just one, and otherwise None."""
        return None if isinstance(self.source, str) or self.source.size != 1 else self.source.item()

    def scalar(self, number: float) -> np.ndarray:
        """Return a constant that an operator can combine with this value."""
        return np.asarray(number, working_dtype(self.dtype))


def working_dtype(dtype: Any) -> np.dtype:
    """Return the dtype in which the graph computes with a dtype of JAX's. Runtimes have few kernels for the others."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64 if dtype == np.float64 else np.float32)
    if jnp.issubdtype(dtype, jnp.integer) and dtype != np.uint64:
        return np.dtype(np.int64 if dtype in (np.int64, np.uint32) else np.int32)
    if dtype == np.bool_:
        return np.dtype(np.bool_)
    raise NotCovered(f"on numbers of type {dtype}")


def is_static(sizes: Sequence[Size]) -> bool:
    """Return whether none of these sizes depends on the number of rows."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def static(sizes: Sequence[Size]) -> list[int]:
    """Return sizes as plain numbers, for an operator that cannot compute them from the number of rows."""
    if not is_static(sizes):
        raise NotCovered("along an axis whose length depends on the number of rows")
    return [int(size) for size in sizes]
