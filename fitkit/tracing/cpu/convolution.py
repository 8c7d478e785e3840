"""The rule for convolutions. It covers their gradients too, which are convolutions with the axes in other roles.

Within this module an input `x` is laid out as (batch, *space, channels), and a kernel `w` as (*space, in, out).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.tracing.cpu.casts import narrowed, widened
from fitkit.tracing.cpu.windows import Padding, Sizes, padded, taps
from fitkit.tracing.jaxpr import ArrayType

_MAX_DEPTHWISE_TAPS = 64
_MAX_PATCH_WIDTH = 32
_MAX_PATCH_TAPS = 64
_VECTOR_WIDTH = 8
_MAX_SPREAD_TAPS = 3
_LEAST_GROWTH_TO_SPREAD = 1.15
# The lengths of a sum that XLA unrolls and vectorizes, in order of preference.
_RUN_LENGTHS = (7, 6, 5, 4, 3, 2)
_TAPS_PER_REDUCTION = 9


@dataclass(frozen=True)
class _Geometry:
    """How a kernel slides over an input. Each field has an entry for each spatial axis."""

    strides: Sizes
    padding: Padding
    input_dilation: Sizes
    kernel_dilation: Sizes

    def views_by_kernel_tap(self, x: jax.Array, kernel_size: Sizes) -> list[jax.Array]:
        """Return, for each tap of a small kernel, the part of `x` that it is multiplied with."""
        return taps(
            self._padded(x),
            window=[1, *kernel_size, 1],
            strides=[1, *self.strides, 1],
            dilation=[1, *self.kernel_dilation, 1],
        )

    def views_by_output_position(self, x: jax.Array, kernel_size: Sizes, output_size: Sizes) -> list[jax.Array]:
        """Return, for each position of a small output, the part of `x` that the whole kernel is multiplied with."""
        # The kernel and the output swap roles, and so do the strides and the dilation.
        views = taps(
            self._padded(x),
            window=[1, *output_size, 1],
            strides=[1, *self.kernel_dilation, 1],
            dilation=[1, *self.strides, 1],
        )
        shape = (len(x), *kernel_size, x.shape[-1])
        return [view if view.shape == shape else lax.slice(view, [0] * x.ndim, shape) for view in views]

    def _padded(self, x: jax.Array) -> jax.Array:
        return padded(x, 0, [(0, 0), *self.padding, (0, 0)], [1, *self.input_dilation, 1])


def can_rewrite_convolution(lhs: ArrayType, out_sharding: jax.NamedSharding | None) -> bool:
    """Return whether the rule covers a convolution: one of floats, in 1 to 3 dimensions, that XLA is free to place."""
    is_placed_by_xla = out_sharding is None or not any(out_sharding.spec)
    return jnp.issubdtype(lhs.dtype, jnp.floating) and 3 <= lhs.ndim <= 5 and is_placed_by_xla


def convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    result_type: ArrayType,
    is_sharded: bool,
    window_strides: Sizes,
    padding: Padding,
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: np.dtype | None,
    out_sharding: jax.NamedSharding | None,
) -> jax.Array | None:
    """Compute `conv_general_dilated` in the form that is fastest for its shapes, or return None to leave it.

    `result_type` has the shape and dtype of the result, and `is_sharded` says whether the program runs on several
    devices. The other arguments are the primitive's own.
    """
    if not can_rewrite_convolution(lhs, out_sharding):
        return None
    batch_axis, feature_axis, *space_axes = dimension_numbers.lhs_spec
    kernel_out_axis, kernel_in_axis, *kernel_space_axes = dimension_numbers.rhs_spec
    out_batch_axis, out_feature_axis, *out_space_axes = dimension_numbers.out_spec
    kernel_size = [rhs.shape[axis] for axis in kernel_space_axes]
    output_size = [result_type.shape[axis] for axis in out_space_axes]
    geometry = _Geometry(window_strides, padding, lhs_dilation, rhs_dilation)
    convolve = functools.partial(_channels_last, geometry=geometry, precision=precision, is_sharded=is_sharded)

    sum_dtype = jnp.result_type(result_type.dtype, lhs.dtype, np.float32)  # XLA sums 16-bit values in float32 too.
    lhs = widened(lhs, sum_dtype)
    rhs = widened(rhs, sum_dtype)
    # In a kernel's gradient the "features" are the rows of the batch, and the "kernel" is the output's gradient.
    is_kernel_gradient = feature_group_count == 1 and feature_axis < batch_axis
    batch_size = lhs.shape[batch_axis]
    channels = lhs.shape[feature_axis]
    out_channels = rhs.shape[kernel_out_axis]

    def as_convolution(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = lhs.transpose(batch_axis, *space_axes, feature_axis)
        return x, rhs.transpose(*kernel_space_axes, kernel_in_axis, kernel_out_axis)

    def as_kernel_gradient() -> tuple[jax.Array, jax.Array]:
        layer_input = lhs.transpose(feature_axis, *space_axes, batch_axis)
        return layer_input, rhs.transpose(kernel_in_axis, *kernel_space_axes, kernel_out_axis)

    if batch_group_count == batch_size > 1 and math.prod(output_size) <= _MAX_DEPTHWISE_TAPS:
        layer_input, output_gradient = as_kernel_gradient()
        views = geometry.views_by_output_position(_repeated(layer_input, out_channels), kernel_size, output_size)
        y = _depthwise_kernel_gradient(views, output_gradient, output_size)
    elif batch_group_count > 1:
        x, w = as_convolution(lhs, rhs)
        groups = zip(jnp.split(x, batch_group_count), jnp.split(w, batch_group_count, -1), strict=True)
        y = jnp.concatenate([convolve(x_group, w_group, groups=1) for x_group, w_group in groups], -1)
    elif is_kernel_gradient and _is_narrow(output_size, batch_size):
        layer_input, output_gradient = as_kernel_gradient()
        views = geometry.views_by_output_position(layer_input, kernel_size, output_size)
        y = _kernel_gradient_as_product(views, output_gradient, output_size, precision)
    elif is_kernel_gradient:
        # Without the barriers XLA would compute both operands again inside their transposes, one value at a time.
        y = convolve(*as_convolution(lax.optimization_barrier(lhs), lax.optimization_barrier(rhs)), groups=1)
    else:
        x, w = as_convolution(lhs, rhs)
        if feature_group_count == channels and _suits_taps(w, channels):
            y = _depthwise(geometry.views_by_kernel_tap(_repeated(x, out_channels), kernel_size), w)
        elif feature_group_count == 1 and _suits_patches(x, kernel_size):
            patches = _patches(geometry.views_by_kernel_tap(x, kernel_size))
            y = jnp.dot(patches, w.reshape(-1, out_channels), precision=precision)
            y = y.reshape(batch_size, *output_size, -1)
        elif feature_group_count == 1 and _suits_spreading(x, w, geometry, output_size):
            y = _spread_products(x, w, geometry, convolve)
        else:
            y = convolve(x, w, groups=feature_group_count)

    to_result_layout = np.argsort([out_batch_axis, *out_space_axes, out_feature_axis])
    return narrowed(y.transpose(to_result_layout), result_type.dtype, is_convolved=True)


def _suits_taps(w: jax.Array, channels: int) -> bool:
    """Return whether a convolution with one input channel in each group is fastest as elementwise products."""
    tap_count = math.prod(w.shape[:-2])
    if channels == 1:
        return tap_count <= _MAX_PATCH_WIDTH and w.shape[-1] >= _VECTOR_WIDTH
    return tap_count <= _MAX_DEPTHWISE_TAPS


def _suits_spreading(x: jax.Array, w: jax.Array, geometry: _Geometry, output_size: Sizes) -> bool:
    """Return whether so much of a convolution's work is on its padding that `_spread_products` is faster.

    This is so for the input's gradient in a layer that has no padding and small images.
    """
    is_dense = max(*geometry.strides, *geometry.input_dilation, *geometry.kernel_dilation) == 1
    grows = output_size[-1] >= _LEAST_GROWTH_TO_SPREAD * x.shape[-2]
    return is_dense and grows and 1 < w.shape[-3] <= _MAX_SPREAD_TAPS and w.shape[-1] <= x.shape[-1]


def _spread_products(x: jax.Array, w: jax.Array, geometry: _Geometry, convolve: Callable[..., jax.Array]) -> jax.Array:
    """Return a convolution that does no work on the padding of its last axis.

    The taps along that axis become further output channels, which are then shifted and added up. Doing this along
    every axis would save a little more work, but take several times the memory.
    """
    *other_taps, tap_count, in_channels, out_channels = w.shape
    low, high = geometry.padding[-1]
    unpadded = replace(geometry, padding=[*geometry.padding[:-1], (0, 0)])
    side_by_side = w.swapaxes(-3, -2).reshape(*other_taps, 1, in_channels, -1)
    products = convolve(x, side_by_side, groups=1, geometry=unpadded)
    terms = []
    for tap, part in enumerate(lax.split(products, [out_channels] * tap_count, axis=x.ndim - 1)):
        shift = (low - tap, high - (tap_count - 1 - tap), 0)
        terms.append(lax.pad(part, np.zeros((), x.dtype), [*[(0, 0, 0)] * (x.ndim - 2), shift, (0, 0, 0)]))
    return lax.optimization_barrier(functools.reduce(lax.add, terms))


def _suits_patches(x: jax.Array, kernel_size: Sizes) -> bool:
    """Return whether a convolution is faster as one matrix product of its patches."""
    # XLA swaps an input with a kernel that has more positions, and then runs the convolution as a plain loop. The
    # last stages of a deep network on small images have such inputs.
    is_smaller_than_kernel = math.prod(x.shape[1:-1]) < math.prod(kernel_size) <= _MAX_PATCH_TAPS
    return is_smaller_than_kernel or _is_narrow(kernel_size, x.shape[-1])


def _is_narrow(window: Sizes, channels: int) -> bool:
    """Return whether patches are narrow enough that copying them out for one matrix product saves time."""
    tap_count = math.prod(window)
    return tap_count == 1 or tap_count * channels <= _MAX_PATCH_WIDTH


def _patches(views: list[jax.Array]) -> jax.Array:
    """Return the im2col matrix, which has a row for each window and a column for each tap and channel."""
    patches = jnp.concatenate(views, -1)
    return patches.reshape(-1, patches.shape[-1])


def _kernel_gradient_as_product(
    views: list[jax.Array], output_gradient: jax.Array, output_size: Sizes, precision: lax.PrecisionLike
) -> jax.Array:
    """Return the gradient of a narrow kernel, as (in, *space, out), from one matrix product."""
    in_channels = views[0].shape[-1]
    patches = _patches(views)
    contract_rows = (((0,), (0,)), ((), ()))
    product = lax.dot_general(patches, output_gradient.reshape(len(patches), -1), contract_rows, precision)
    return jnp.moveaxis(product.reshape(*output_size, in_channels, -1), -2, 0)


def _repeated(x: jax.Array, output_channels: int) -> jax.Array:
    """Return the input of a depthwise convolution with a channel for each output channel, or one for them all."""
    channels = x.shape[-1]
    return x if channels in (1, output_channels) else jnp.repeat(x, output_channels // channels, -1)


def _depthwise(views: list[jax.Array], w: jax.Array) -> jax.Array:
    """Return a depthwise convolution as a sum of one elementwise product for each tap."""
    weights = lax.split(w.reshape(len(views), *[1] * (w.ndim - 2), -1), [1] * len(views))
    y = functools.reduce(lax.add, map(lax.mul, views, weights))
    # The barrier keeps XLA from computing the sum again in each operation that reads it.
    return lax.optimization_barrier(y)


def _depthwise_kernel_gradient(views: list[jax.Array], output_gradient: jax.Array, output_size: Sizes) -> jax.Array:
    """Return the gradient of a depthwise kernel, as (1, *space, out), from one sum of products for each tap."""
    if len(views) > _TAPS_PER_REDUCTION:  # Otherwise each reduction would compute this gradient again.
        output_gradient = lax.optimization_barrier(output_gradient)
    shape, run_axis = _in_short_runs(output_gradient.shape)
    products = [lax.reshape(lax.mul(view, output_gradient), shape) for view in views]
    run_sums: list[jax.Array] = []
    for start in range(0, len(products), _TAPS_PER_REDUCTION):
        group = products[start : start + _TAPS_PER_REDUCTION]
        zeros = [np.zeros((), output_gradient.dtype)] * len(group)
        # A reduction with many results reads the data once. XLA vectorizes it only if it is short enough to unroll.
        run_sums += lax.reduce(group, zeros, _add_pairwise, (run_axis,))
    tap_sums = [lax.reduce_sum(part, tuple(range(part.ndim - 1))) for part in run_sums]
    return lax.concatenate(tap_sums, 0).reshape(1, *output_size, -1)


def _in_short_runs(shape: Sizes) -> tuple[Sizes, int]:
    """Return a shape in which one axis is cut into short runs, and the axis along which those runs lie.

    A spatial axis is best, since its values are close together in memory. If no axis can be cut, the batch is the run.
    """
    for length in _RUN_LENGTHS:
        for axis in (*range(1, len(shape) - 1), 0):
            if shape[axis] % length == 0:
                return (*shape[:axis], shape[axis] // length, length, *shape[axis + 1 :]), axis + 1
    return shape, 0


def _add_pairwise(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
    return [lax.add(a, b) for a, b in zip(left, right, strict=True)]


def _channels_last(
    x: jax.Array, w: jax.Array, *, groups: int, geometry: _Geometry, precision: lax.PrecisionLike, is_sharded: bool
) -> jax.Array:
    """Convolve in the one layout for which XLA has a fast kernel.

    XLA converts to this layout by itself, but not inside a loop or a branch.
    """
    # If JAX drops this experimental module, the rewrite falls back, and importing fitkit still works.
    from jax.experimental import layout

    rank = x.ndim
    image_spec = (0, rank - 1, *range(1, rank - 1))
    kernel_spec = (rank - 1, rank - 2, *range(rank - 2))
    if not is_sharded:  # This saves a pass over each transpose, but would gather a sharded array.
        row_major = layout.Layout(tuple(range(rank)))
        x = layout.with_layout_constraint(x, row_major)
        w = layout.with_layout_constraint(w, row_major)
    x, w = lax.optimization_barrier([x, w])  # The barriers keep XLA from folding the transposes back in.
    y = lax.conv_general_dilated(
        x,
        w,
        window_strides=geometry.strides,
        padding=geometry.padding,
        lhs_dilation=geometry.input_dilation,
        rhs_dilation=geometry.kernel_dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image_spec, kernel_spec, image_spec),
        feature_group_count=groups,
        precision=precision,
    )
    return lax.optimization_barrier(y)
