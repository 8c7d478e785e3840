"""Keeping the values of steps in float32, unless that would turn one into infinity."""

import numpy as np
from numpy.typing import ArrayLike


def as_float32(values: ArrayLike) -> np.ndarray:
    """Return the values as float32. One that is too large for it becomes infinity, with no warning."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def narrowed(values: ArrayLike) -> np.ndarray:
    """Return the values as float32, or as float64 if a finite one is too large for that, as in JAX's 64-bit mode."""
    narrow = as_float32(values)
    is_infinite = np.isinf(narrow)
    has_overflowed = is_infinite.any() and np.isfinite(np.asarray(values)[is_infinite]).any()
    return np.asarray(values, np.float64) if has_overflowed else narrow
