"""Losses for regression."""

import jax
import jax.numpy as jnp
import optax

from fitkit.base.arguments import positive_number
from fitkit.data.labels import Classes
from fitkit.losses.base import Loss
from fitkit.losses.sums import as_float


class _RegressionLoss(Loss):
    """A loss that depends only on the errors, `outputs - targets`."""

    kind = "regression"

    def _position_losses(
        self, outputs: jax.Array, targets: jax.Array, classes: Classes | None
    ) -> tuple[jax.Array, None]:
        """Return the loss of each output value, and None for their weights, since all values count alike."""
        errors = outputs - as_float(targets).reshape(outputs.shape)
        return self._elementwise(errors), None

    def _elementwise(self, errors: jax.Array) -> jax.Array:
        """Return the loss of each error."""
        raise NotImplementedError


class SquaredError(_RegressionLoss):
    """The mean squared error, which users ask for as "mse"."""

    plain_name = "mse"

    def _elementwise(self, errors: jax.Array) -> jax.Array:
        return errors**2


class AbsoluteError(_RegressionLoss):
    """The mean absolute error, which users ask for as "mae"."""

    plain_name = "mae"

    def _elementwise(self, errors: jax.Array) -> jax.Array:
        # jnp.abs has the gradient 1 at 0, which would push an exact fit away.
        return errors * jnp.sign(errors)


class Huber(_RegressionLoss):
    """The Huber loss: half the squared error for small errors, and linear for large ones, so outliers pull less.

    Args:
        delta: The size of error at which the loss turns from quadratic to linear.

    >>> Huber(delta=0.5)
    huber(delta=0.5)
    """

    plain_name = "huber"

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = positive_number("delta", delta)

    def _elementwise(self, errors: jax.Array) -> jax.Array:
        return optax.huber_loss(errors, delta=self.delta)
