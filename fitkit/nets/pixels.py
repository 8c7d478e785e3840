"""The first layer of an image network, which checks its images and normalizes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from fitkit.base.pixels import UNIT_PIXELS, are_unit_pixels, pixel_range_message
from fitkit.errors import DataError, ShapeError, warn

PerChannel = float | Sequence[float]

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class PixelStatistic(nnx.Variable):
    """A constant that belongs to the weights. It never trains, and it is saved and loaded with them."""


class NormalizePixels(nnx.Module):
    """Takes channels-last images in 0 to 1, and returns `(images - mean) / std`.

    Args:
        channels: The number of channels that it returns. A single grey channel is repeated to fill them.
        mean: The mean of each channel. The default is ImageNet's for three channels, and otherwise 0.
        std: The standard deviation of each. The default is ImageNet's for three channels, and otherwise 1.
    """

    def __init__(self, channels: int, mean: PerChannel | None, std: PerChannel | None) -> None:
        if mean is None:
            mean = _IMAGENET_MEAN if channels == 3 else 0
        if std is None:
            std = _IMAGENET_STD if channels == 3 else 1
        if not np.all(np.asarray(std) > 0):
            raise ValueError(f"std is {std!r}, but each of its numbers must be above 0.")
        self.channels = channels
        self.offset = PixelStatistic(_per_channel("mean", mean, channels))
        self.spread = PixelStatistic(_per_channel("std", std, channels))

    def __call__(self, images: jax.Array) -> jax.Array:
        images = jnp.asarray(images)
        _check_shape(images.shape, self.channels)
        if images.dtype == np.uint8:
            images = images / 255
        elif jnp.issubdtype(images.dtype, jnp.integer):
            raise DataError(
                f"The images are {images.dtype}, but the network takes floats from 0 to 1, or uint8 from 0 to 255. "
                "Divide them by the value of white, as in images / 255."
            )
        else:
            _warn_if_out_of_range(images)
            images = checkpoint_name(images, UNIT_PIXELS)
        return (images - self.offset[...]) / self.spread[...]


def _per_channel(name: str, value: PerChannel, channels: int) -> jax.Array:
    numbers = np.asarray(value, np.float32)
    if numbers.shape not in ((), (1,), (channels,)) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} is {value!r}, but it must be a number, or one for each of {channels} channels.")
    return jnp.asarray(np.broadcast_to(numbers, channels))


def _check_shape(shape: tuple[int, ...], channels: int) -> None:
    accepted = (1, channels)
    if len(shape) == 4 and shape[-1] in accepted:
        return
    if len(shape) == 4 and shape[1] in accepted:
        fix = "The channel axis seems to come first. Move it to the end: np.moveaxis(images, 1, -1)."
    elif len(shape) == 4 and (shape[-1], channels) == (4, 3):
        fix = "If the last channel is transparency, drop it: images[..., :3]."
    elif len(shape) == 4:
        fix = f"Convert the images, or build a network with channels={shape[-1]}."
    elif len(shape) == 3 and shape[-1] in accepted:
        fix = "If this is one image, add the axis of the rows: image[None]."
    elif len(shape) == 3:
        fix = "If these are grey images, add the channel axis: images[..., None]."
    else:
        fix = "Reshape them: images.reshape(-1, height, width, channels)."
    raise ShapeError(
        f"The network got images of shape {shape}, but it takes (rows, height, width, {channels}), with the channels "
        f"last.\n{fix}"
    )


def _warn_if_out_of_range(images: jax.Array) -> None:
    """Check the values of a direct call. A traced call has none, so a compiled model checks its data instead."""
    if isinstance(images, jax.core.Tracer) or not images.size:
        return
    values = np.asarray(images)
    low, high = float(values.min()), float(values.max())
    if not are_unit_pixels(low, high):
        warn(pixel_range_message("The images have", low, high))
