"""Losses of values."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fitkit.base.arguments import positive_number
from fitkit.losses.base import Loss
from fitkit.losses.sums import as_float


class _OfErrors(Loss):
    kind = "regression"

    def _of(self, errors: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _positions(self, outputs: jax.Array, targets: jax.Array, classes: Any) -> tuple[jax.Array, None]:
        return self._of(outputs - as_float(targets).reshape(outputs.shape)), None


class SquaredError(_OfErrors):
    plain_name = "mse"

    def _of(self, errors: jax.Array) -> jax.Array:
        return errors**2


class AbsoluteError(_OfErrors):
    plain_name = "mae"

    def _of(self, errors: jax.Array) -> jax.Array:
        return errors * jnp.sign(errors)  # jnp.abs has the gradient 1 at 0, which would push an exact fit away.


class Huber(_OfErrors):
    """Half the squared error up to `delta`, and linear beyond."""

    plain_name = "huber"

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = positive_number("delta", delta)

    def _of(self, errors: jax.Array) -> jax.Array:
        return optax.huber_loss(errors, delta=self.delta)
