"""The optimizer's settings that may change from step to step, and the array that carries them to the device.

They are inputs of the compiled step, so another learning rate or schedule compiles nothing. To keep a call cheap, one
step's values travel as one vector, and a block of steps as a table with a row for each. Only this module knows the
order of the columns.
"""

from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

Name = Literal["lr", "momentum", "weight_decay", "grad_clip"]
_Array = TypeVar("_Array", jax.Array, np.ndarray)


class Hyperparameters(NamedTuple):
    """The settings of one step, or of several, by name.

    Attributes:
        lr: The learning rate.
        momentum: The decay of the optimizer's first moment, where it has one.
        weight_decay: The strength of the decoupled weight decay.
        grad_clip: The global norm to which gradients are clipped.
    """

    lr: ArrayLike
    momentum: ArrayLike
    weight_decay: ArrayLike
    grad_clip: ArrayLike


def vector_spec() -> jax.ShapeDtypeStruct:
    """Return the shape and type of one step's vector."""
    return jax.ShapeDtypeStruct((len(Hyperparameters._fields),), jax.dtypes.canonicalize_dtype(float))


def pack(values: Hyperparameters, steps: int) -> np.ndarray:
    """Return a table with a row for each step. Each value is one number, or has one for each step."""
    spec = vector_spec()
    table = np.empty((steps, *spec.shape), spec.dtype)
    for column, value in enumerate(values):
        table[:, column] = value
    return table


def without_nan(packed: np.ndarray) -> np.ndarray:
    """Return the values for the device. NaN stands for one that is not used, but it would set off `jax.debug_nans`."""
    return np.where(np.isnan(packed), 0, packed)


def unpack(vector: jax.Array) -> Hyperparameters:
    """Return all the values of one step's vector."""
    return Hyperparameters(*vector)


def read(packed: _Array, name: Name) -> _Array:
    """Return one value of a step's vector, or one column of a table."""
    column = Hyperparameters._fields.index(name)
    return packed[column] if packed.ndim == 1 else packed[:, column]
