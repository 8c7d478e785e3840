"""The network of Ismail Fawaz et al., "InceptionTime: Finding AlexNet for Time Series Classification" (2020)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from fitkit.base.arguments import whole_number
from fitkit.errors import ShapeError

_FILTER_LENGTHS = (10, 20, 40)
_MODULES_IN_A_BLOCK = 3
# With Flax's 0.99, a short fit would end with running statistics that still hold much of their initial values.
_MOMENTUM = 0.9


class InceptionTime(nnx.Module):
    """A convolutional network for time series, which looks at them through filters of several lengths at once.

    It takes series of any length as (rows, time, channels), and with one channel also as (rows, time). It returns
    (rows, outputs). Rows may differ in length. Its layers are `blocks` and `head`. The defaults give one of the five
    equal networks whose probabilities the paper averages.

    Args:
        channels: The number of values at each time step.
        outputs: The number of classes or of values to predict. Or the shape of one row's outputs, such as
            `(horizon, targets)` for a forecast.
        rngs: The source of the initial weights. The default is `nnx.Rngs(0)`.
        filters: The number of filters of each length. The network is four times as wide.
        blocks: The number of residual blocks, each of three Inception modules.

    Example:
        >>> import numpy as np
        >>> net = InceptionTime(3, 5, filters=2, blocks=1)
        >>> net(np.zeros((2, 100, 3))).shape
        (2, 5)
    """

    def __init__(
        self,
        channels: int,
        outputs: int | Sequence[int],
        rngs: nnx.Rngs | None = None,
        *,
        filters: int = 32,
        blocks: int = 2,
    ) -> None:
        self.channels = whole_number("channels", channels)
        sizes = outputs if isinstance(outputs, list | tuple) and outputs else [outputs]
        self.output_shape = tuple(whole_number("outputs", size) for size in sizes)
        filters = whole_number("filters", filters)
        rngs = nnx.Rngs(0) if rngs is None else rngs

        width = _width_of(filters)
        inputs = [self.channels] + [width] * (whole_number("blocks", blocks) - 1)
        self.blocks = nnx.List([ResidualBlock(count, filters, rngs=rngs) for count in inputs])
        self.head = nnx.Linear(width, math.prod(self.output_shape), rngs=rngs)

    def features(self, series: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Return what the head gets: the last block's channels, averaged over time.

        Args:
            series: As for a call of the network.
            mask: For padded rows, (rows, time) booleans that are True at the real steps.
        """
        x = jnp.asarray(series)
        if x.ndim == 2 and self.channels == 1:
            x = x[..., None]
        if x.ndim != 3 or x.shape[-1] != self.channels:
            raise ShapeError(
                f"InceptionTime was built for (rows, time, {self.channels}), but got {jnp.shape(series)}. Give it the "
                "number of channels that the series have. If they are (rows, channels, time), use x.swapaxes(1, 2)."
            )
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(float)
        is_real = None if mask is None else jnp.asarray(mask, bool)[..., None]
        for block in self.blocks:
            x = block(x, is_real)
        return x.mean(axis=1, where=is_real)

    def __call__(self, series: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        outputs = self.head(self.features(series, mask))
        return outputs.reshape(outputs.shape[0], *self.output_shape)


class ResidualBlock(nnx.Module):
    """Three Inception modules, whose result is added to a projection of their input."""

    def __init__(self, inputs: int, filters: int, *, rngs: nnx.Rngs) -> None:
        width = _width_of(filters)
        counts = [inputs] + [width] * (_MODULES_IN_A_BLOCK - 1)
        self.branch = nnx.List([InceptionModule(count, filters, rngs=rngs) for count in counts])
        self.shortcut = nnx.Linear(inputs, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=_MOMENTUM, rngs=rngs)

    def __call__(self, x: jax.Array, is_real: jax.Array | None) -> jax.Array:
        residual = x
        for module in self.branch:
            residual = module(residual, is_real)
        return nnx.relu(residual + self.norm(self.shortcut(x), mask=is_real))


class InceptionModule(nnx.Module):
    """Convolutions of three lengths over a bottleneck, side by side with a projection of the max-pooled input."""

    def __init__(self, inputs: int, filters: int, *, rngs: nnx.Rngs) -> None:
        # A single channel cannot be narrowed.
        self.bottleneck = nnx.Linear(inputs, filters, use_bias=False, rngs=rngs) if inputs > 1 else None
        narrow = filters if inputs > 1 else 1
        self.convs = nnx.List(
            [nnx.Conv(narrow, filters, (length,), use_bias=False, rngs=rngs) for length in _FILTER_LENGTHS]
        )
        self.after_pool = nnx.Linear(inputs, filters, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(_width_of(filters), momentum=_MOMENTUM, rngs=rngs)

    def __call__(self, x: jax.Array, is_real: jax.Array | None) -> jax.Array:
        # Padding is filled with what each operation takes to lie beyond the end of a row.
        narrow = _filled(x if self.bottleneck is None else self.bottleneck(x), is_real, 0)
        pooled = nnx.max_pool(_filled(x, is_real, -jnp.inf), (3,), padding="SAME")
        branches = [conv(narrow) for conv in self.convs]
        branches.append(self.after_pool(_filled(pooled, is_real, 0)))
        return nnx.relu(self.norm(jnp.concatenate(branches, axis=-1), mask=is_real))


def _filled(x: jax.Array, is_real: jax.Array | None, fill: float) -> jax.Array:
    return x if is_real is None else jnp.where(is_real, x, fill)


def _width_of(filters: int) -> int:
    """Return the number of channels that a module returns: those of each filter length, and of the pooling."""
    return filters * (len(_FILTER_LENGTHS) + 1)
