"""The quantile loss, and the reading of outputs that hold several quantiles."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import number_within
from fitkit.base.tasks import AnyArray, Shape, same_but_for_trailing_ones, without_trailing_ones
from fitkit.data.labels import Classes
from fitkit.errors import ShapeError
from fitkit.losses.base import Loss
from fitkit.losses.sums import as_float


class Quantile(Loss):
    """The quantile loss, or pinball loss, with which a model learns a value that a given share of targets lie below.

    With several quantiles the outputs have one more axis than the targets, the last, with an entry for each. The loss
    is then the mean over them. The built-in metrics and `decoded` take the median, which is interpolated between its
    neighbours if 0.5 is not among the quantiles. A metric function of your own gets all outputs.

    Args:
        quantiles: A number between 0 and 1, or several in rising order. With 0.5 the loss is half the absolute error.

    >>> Quantile([0.25, 0.75])(np.array([[1.0, 1.0]]), np.array([3.0])).tolist()
    [[0.5, 1.5]]
    """

    plain_name = "quantile"
    kind = "regression"

    def __init__(self, quantiles: float | Sequence[float] = 0.5) -> None:
        given = list(quantiles) if np.iterable(quantiles) and not isinstance(quantiles, str) else [quantiles]
        levels = tuple(number_within("A quantile", level, 0, 1) for level in given)
        if not levels or not (np.diff([0, *levels, 1]) > 0).all():
            raise ValueError(
                f"quantiles is {list(levels)}, but it must hold numbers above 0 and below 1, in rising order and "
                "each once, such as [0.1, 0.5, 0.9]."
            )
        self.quantiles = levels if len(levels) > 1 else levels[0]

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        levels = several_quantiles(self)
        if levels is None:
            super().check_shapes(what, outputs, targets)
        elif len(outputs) < 2 or outputs[-1] != len(levels) or not same_but_for_trailing_ones(outputs[:-1], targets):
            expected = (*without_trailing_ones(targets), len(levels))
            raise ShapeError(
                f'The model returns {outputs} but the {what} are {targets}. "{self.name}" needs an output for each '
                f"target and quantile, with the quantiles last: {expected}. Change the model's last layer, and "
                "reshape what it returns."
            )

    def _position_losses(
        self, outputs: jax.Array, targets: jax.Array, classes: Classes | None
    ) -> tuple[jax.Array, None]:
        shape = (*outputs.shape[:-1], 1) if several_quantiles(self) else outputs.shape
        shortfalls = as_float(targets).reshape(shape) - outputs
        levels = jnp.broadcast_to(jnp.asarray(self.quantiles, shortfalls.dtype), shortfalls.shape)
        slopes = jnp.where(shortfalls > 0, levels, levels - 1)
        # An exact fit gets no gradient, which would push it away.
        return shortfalls * jnp.where(shortfalls == 0, 0, slopes), None


def several_quantiles(loss: Loss | None) -> tuple[float, ...] | None:
    """Return the quantiles along the last axis of the outputs under this loss, or None if they have no such axis."""
    return loss.quantiles if isinstance(loss, Quantile) and isinstance(loss.quantiles, tuple) else None


def median_of(outputs: AnyArray, quantiles: Sequence[float] | None) -> AnyArray:
    """Return the median of outputs whose last axis has these quantiles. With None, return the outputs as they are.

    It is interpolated between its neighbours. If all quantiles lie on one side of it, the nearest stands in.
    """
    if quantiles is None:
        return outputs
    place, fraction = divmod(float(np.interp(0.5, quantiles, range(len(quantiles)))), 1)
    below = outputs[..., int(place)]
    return below + fraction * (outputs[..., int(place) + 1] - below) if fraction else below
