"""Learning a scaled target: which losses allow it, and the way between the module's outputs and the target's units.

A module can learn `(target - center) / scale` only if the loss reads an output as an estimate of the target. That is
so if the loss depends on the errors alone. A Poisson loss, for one, reads an output as the logarithm of a rate.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.trees import PyTree
from fitkit.errors import ShapeError
from fitkit.losses.base import FromFunction, Loss
from fitkit.losses.quantile import several_quantiles
from fitkit.losses.sums import as_float
from fitkit.prepare.base import TargetScale

# Scaling the errors only multiplies these losses by a constant, so they mean the same in any units.
_SAME_IN_ANY_UNITS = ("mse", "mae", "quantile")
# These have a threshold, which is in standard deviations of the target.
_WITH_A_THRESHOLD = ("huber",)
_TRIAL_ROWS = 4


class ScaleValues(NamedTuple):
    """The numbers of an `OutputScaling`, as a tree that a program can take. One target has plain floats, not arrays."""

    center: Any
    scale: Any
    loss_unit: Any


@dataclass(frozen=True)
class OutputScaling:
    """How one of a module's outputs stands for a scaled target.

    Attributes:
        target: The target's centre and scale.
        has_quantile_axis: Whether the output has a last axis of quantiles, which the target lacks.
        reports_target_units: Whether the reported loss is computed in the target's units, or of the scaled target.
        loss_unit: For a loss that is only ever computed in the target's units, what it is divided by for the gradient.
    """

    target: TargetScale
    has_quantile_axis: bool = False
    reports_target_units: bool = True
    loss_unit: float | None = None

    def values(self) -> ScaleValues:
        """Return the numbers to compute with: its own, or within `with_values` the tracers that stand for them."""
        if traced := _TRACED_VALUES.get({}).get(self):
            return traced
        center, scale = self.target.center, self.target.scale
        if len(center) == 1:
            return ScaleValues(float(center[0]), float(scale[0]), self.loss_unit)
        dtype = jax.dtypes.canonicalize_dtype(float)
        return ScaleValues(np.array(center, dtype), np.array(scale, dtype), self.loss_unit)

    def in_target_units(self, output: PyTree) -> jax.Array:
        """Return the module's output as an estimate of the target."""
        if not hasattr(output, "shape"):
            raise ShapeError(
                f"prepare scales the target, so it needs one array of outputs to convert back, but the model returns a "
                f"{type(output).__name__}. Return one array, or give a loss for each output by its name."
            )
        center, scale = self._along(output.shape, "The model returns", self.has_quantile_axis)
        return as_float(output) * scale + center

    def scaled(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return an output and its target, which are in the target's units, in those that the module learns."""
        center, scale = self._along(output.shape, "The model returns", self.has_quantile_axis)
        scaled_output = (output - center) / scale
        center, scale = self._along(target.shape, "The targets are", has_quantile_axis=False)
        return scaled_output, (as_float(target) - center) / scale

    def _along(
        self, shape: tuple[int, ...], subject: str, has_quantile_axis: bool
    ) -> tuple[float | jax.Array, float | jax.Array]:
        """Return the centre and the scale in a form that broadcasts against an array of this shape."""
        count = len(self.target.center)
        center, scale, _ = self.values()
        if count == 1:
            return center, scale
        own_axes = list(shape[1:-1] if has_quantile_axis else shape[1:])
        while own_axes and own_axes[-1] == 1:
            own_axes.pop()
        if own_axes[-1:] != [count]:
            raise ShapeError(
                f"{subject} {shape}, but prepare has learned the scales of {count} targets, which lie along the last "
                "axis. Change the model's last layer, or learn prepare from the data that the model is trained on."
            )
        broadcast = (count,) + (1,) * (len(shape) - 1 - len(own_axes))
        return jnp.array(center).reshape(broadcast), jnp.array(scale).reshape(broadcast)


_TRACED_VALUES: ContextVar[Mapping[OutputScaling, ScaleValues]] = ContextVar("fitkit_scale_values")


@contextmanager
def with_values(traced: Mapping[OutputScaling, ScaleValues]) -> Iterator[None]:
    """Make scalings compute with a program's arguments, so that models with other target scales can share it."""
    token = _TRACED_VALUES.set(traced)
    try:
        yield
    finally:
        _TRACED_VALUES.reset(token)


def scaling_for(loss: Loss, target: TargetScale) -> OutputScaling | None:
    """Return how a module learns a scaled target under this loss, or None if it must learn the target as it is."""
    if loss.classifies:
        return None
    if not isinstance(loss, FromFunction) and loss.plain_name in (*_SAME_IN_ANY_UNITS, *_WITH_A_THRESHOLD):
        return OutputScaling(target, bool(several_quantiles(loss)), loss.plain_name in _SAME_IN_ANY_UNITS)
    # The numbers in a user's function are in the target's units, so it is never given scaled values.
    unit = _loss_of_one_deviation(loss.function if isinstance(loss, FromFunction) else loss, target)
    return None if unit is None else OutputScaling(target, loss_unit=unit)


def depends_on_errors_alone(loss: Loss) -> bool:
    """Return whether a loss, which may be a user's own, reads an output as an estimate of the target."""
    return scaling_for(loss, TargetScale((0.0,), (1.0,))) is not None


def _loss_of_one_deviation(function: Callable[..., PyTree], target: TargetScale) -> float | None:
    """Return what an error of one scale adds to a loss, or None unless trials show that it depends on errors alone."""
    width = len(target.center)
    for shape in ((_TRIAL_ROWS, width), (_TRIAL_ROWS,), (_TRIAL_ROWS, _TRIAL_ROWS, width)):
        try:
            return _unit_for_shape(function, target, shape)
        except Exception:  # The function takes other shapes or types. If it is at fault, the first fit says so.
            continue
    return None


def _unit_for_shape(function: Callable[..., PyTree], target: TargetScale, shape: tuple[int, ...]) -> float | None:
    def mean_loss(outputs: np.ndarray, targets: np.ndarray) -> float:
        losses, *_ = jax.tree.leaves(function(jnp.asarray(outputs, float), jnp.asarray(targets, float)))
        return float(np.mean(losses))

    outputs, targets = np.random.RandomState(0).uniform(1, 2, (2, *shape))
    if not np.isclose(mean_loss(outputs + 1, targets + 1), mean_loss(outputs, targets), rtol=1e-3, atol=0):
        return None
    center = np.broadcast_to(target.center, shape)
    missed = (mean_loss(center + target.scale, center) + mean_loss(center - target.scale, center)) / 2
    unit = missed - mean_loss(center, center)
    return unit if 0 < unit < np.inf else None
