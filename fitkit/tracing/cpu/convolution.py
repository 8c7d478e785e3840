"""Convolutions. Gradients are convolutions too, with their axes in other roles."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.tracing.cpu.windows import Padding, Sizes, padded, taps

_MOST_DEPTHWISE_TAPS = 64
_WIDEST_PATCH = 32


@dataclass(frozen=True)
class _Geometry:
    strides: Sizes
    padding: Padding
    input_dilation: Sizes
    kernel_dilation: Sizes

    def _padded(self, x: jax.Array) -> jax.Array:
        return padded(x, 0, [(0, 0), *self.padding, (0, 0)], [1, *self.input_dilation, 1])

    def under_each_weight(self, x: jax.Array, kernel: Sizes) -> list[jax.Array]:
        """What each place of a small kernel is multiplied with."""
        return taps(self._padded(x), [1, *kernel, 1], [1, *self.strides, 1], [1, *self.kernel_dilation, 1])

    def for_each_result(self, x: jax.Array, kernel: Sizes, results: Sizes) -> list[jax.Array]:
        """What a large kernel is multiplied with for each place of a small result."""
        x = self._padded(x)
        views = taps(x, [1, *results, 1], [1, *self.kernel_dilation, 1], [1, *self.strides, 1])
        return [lax.slice(view, [0] * x.ndim, [len(x), *kernel, x.shape[-1]]) for view in views]


def applies(lhs: Any, out_sharding: Any) -> bool:
    is_placed_by_xla = out_sharding is None or not any(out_sharding.spec)
    return jnp.issubdtype(lhs.dtype, jnp.floating) and 3 <= lhs.ndim <= 5 and is_placed_by_xla


def convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    result_type: Any,
    is_sharded: bool,
    window_strides: Sizes,
    padding: Padding,
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any,
) -> jax.Array | None:
    if not applies(lhs, out_sharding):
        return None
    (batch, feature, *space), (kernel_out, kernel_in, *kernel_space), (out_batch, out_feature, *out_space) = (
        dimension_numbers
    )
    geometry = _Geometry(window_strides, padding, lhs_dilation, rhs_dilation)
    channels_last = functools.partial(_channels_last, geometry=geometry, precision=precision, is_sharded=is_sharded)
    wide = jnp.result_type(result_type.dtype, lhs.dtype, np.float32)  # XLA sums 16-bit values in float32 too.
    lhs, rhs = lhs.astype(wide), rhs.astype(wide)
    kernel, results = [rhs.shape[axis] for axis in kernel_space], [result_type.shape[axis] for axis in out_space]
    x, w = lhs.transpose(batch, *space, feature), rhs.transpose(*kernel_space, kernel_in, kernel_out)
    # In a kernel's gradient the "features" are the rows of the batch, and the "kernel" is the output's gradient.
    rows, gradient = lhs.transpose(feature, *space, batch), rhs.transpose(kernel_in, *kernel_space, kernel_out)
    is_kernel_gradient = feature_group_count == 1 and feature < batch

    if batch_group_count == len(x) > 1 and math.prod(results) <= _MOST_DEPTHWISE_TAPS:
        y = _depthwise_kernel_gradient(geometry.for_each_result(rows, kernel, results), gradient, results)
    elif feature_group_count == x.shape[-1] > 1 and math.prod(kernel) <= _MOST_DEPTHWISE_TAPS:
        y = _depthwise(geometry.under_each_weight(x, kernel), w)
    elif batch_group_count > 1:
        pairs = zip(jnp.split(x, batch_group_count), jnp.split(w, batch_group_count, -1), strict=True)
        y = jnp.concatenate([channels_last(*pair, 1) for pair in pairs], -1)
    elif is_kernel_gradient and _is_narrow(results, len(x)):
        patches = _patches(geometry.for_each_result(rows, kernel, results))
        y = lax.dot_general(patches, gradient.reshape(len(patches), -1), (((0,), (0,)), ((), ())), precision)
        y = jnp.moveaxis(y.reshape(*results, len(x), -1), -2, 0)
    elif feature_group_count == 1 and not is_kernel_gradient and _is_narrow(kernel, x.shape[-1]):
        y = jnp.dot(_patches(geometry.under_each_weight(x, kernel)), w.reshape(-1, w.shape[-1]), precision=precision)
        y = y.reshape(len(x), *results, -1)
    else:
        y = channels_last(x, w, feature_group_count)
    return y.transpose(np.argsort([out_batch, *out_space, out_feature])).astype(result_type.dtype)


def _is_narrow(window: Sizes, channels: int) -> bool:
    """Whether copying out the patches for one matrix product costs less than it gains."""
    return math.prod(window) == 1 or math.prod(window) * channels <= _WIDEST_PATCH


def _patches(views: list[jax.Array]) -> jax.Array:
    patches = jnp.concatenate(views, -1)
    return patches.reshape(-1, patches.shape[-1])


def _depthwise(views: list[jax.Array], w: jax.Array) -> jax.Array:
    weights = w.reshape(len(views), views[0].shape[-1], -1)
    y = functools.reduce(lax.add, [view[..., None] * weights[tap] for tap, view in enumerate(views)])
    # The barrier keeps XLA from computing the sum again in each operation that reads it.
    return lax.optimization_barrier(y.reshape(*y.shape[:-2], -1))


def _depthwise_kernel_gradient(views: list[jax.Array], gradient: jax.Array, results: Sizes) -> jax.Array:
    gradient = gradient.reshape(*views[0].shape, -1)
    products = [view[..., None] * gradient for view in views]
    zeros = [np.zeros((), gradient.dtype)] * len(views)
    # One reduction with many results reads the data once; XLA vectorises it only over the first axis.
    sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), (0,))
    return jnp.stack([part.reshape(-1, math.prod(part.shape[-2:])).sum(0) for part in sums]).reshape(1, *results, -1)


def _channels_last(
    x: jax.Array, w: jax.Array, groups: int, *, geometry: _Geometry, precision: Any, is_sharded: bool
) -> jax.Array:
    """The one layout that has a fast kernel. XLA converts to it by itself, but not inside a loop or branch."""
    from jax.experimental import layout  # Here, so that its removal means a fallback and not a failed import.

    rank = x.ndim
    image = (0, rank - 1, *range(1, rank - 1))
    numbers = lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)
    if not is_sharded:  # This saves a pass over each transpose, but would gather an array that is split.
        x, w = (layout.with_layout_constraint(a, layout.Layout(tuple(range(rank)))) for a in (x, w))
    x, w = lax.optimization_barrier([x, w])  # The barriers keep XLA from folding the transposes back in.
    y = lax.conv_general_dilated(
        x,
        w,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.kernel_dilation,
        numbers,
        groups,
        precision=precision,
    )
    return lax.optimization_barrier(y)
