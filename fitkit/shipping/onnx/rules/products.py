"""Matrix products and convolutions."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.rules.elementwise import wrapped
from fitkit.shipping.onnx.rules.shapes import padded, sliced
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Size, Value, static

_ZERO = Value.constant(0, np.float32)


def _dot_general(scope: Scope, operation: Operation, left: Value, right: Value) -> Value:
    (left_summed, right_summed), (left_batch, right_batch) = operation.params["dimension_numbers"]
    dtype = np.int32 if operation.dtype == bool else operation.dtype
    left_free = [axis for axis in range(left.ndim) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right.ndim) if axis not in (*right_summed, *right_batch)]
    batch = [left.shape[axis] for axis in left_batch]
    inner = _product(left, left_summed)
    # Against a single matrix, MatMul takes any number of leading axes.
    rows = [left.shape[axis] for axis in left_free] if left_free and not batch else [_product(left, left_free)]
    columns = _product(right, right_free)

    left = scope.transpose(scope.cast(left, dtype), [*left_batch, *left_free, *left_summed])
    right = scope.transpose(scope.cast(right, dtype), [*right_batch, *right_summed, *right_free])
    name = scope.node(
        "MatMul", scope.reshape(left, [*batch, *rows, inner]), scope.reshape(right, [*batch, inner, columns])
    )
    result = scope.reshape(Value.named(name, [*batch, *rows, columns], dtype), operation.shape)
    return wrapped(scope, scope.cast(result, operation.dtype))


def _product(x: Value, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def _convolution(scope: Scope, operation: Operation, x: Value, kernel: Value) -> Value:
    params = operation.params
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    if params["batch_group_count"] != 1:
        raise NotCovered("with a batch_group_count")
    if x.ndim == 2:
        raise NotCovered("without a spatial axis")
    x = scope.transpose(scope.cast(x, np.float32), input_axes)
    kernel = scope.cast(kernel, np.float32)
    if kernel.array is None or kernel.compact_shape != kernel.shape:
        kernel = scope.transpose(kernel, kernel_axes)
    else:
        kernel = Value.constant(kernel.array.transpose(kernel_axes))
    is_transposed = any(factor != 1 for factor in params["lhs_dilation"])
    name = (_transposed if is_transposed else _plain)(scope, operation, x, kernel)
    result = Value.named(name, [operation.shape[axis] for axis in output_axes], np.float32)
    return scope.cast(scope.transpose(result, np.argsort(output_axes).tolist()), operation.dtype)


def _plain(scope: Scope, operation: Operation, x: Value, kernel: Value) -> str:
    params = operation.params
    before, after = (static(widths) for widths in zip(*params["padding"], strict=True))
    if min(before + after) < 0:
        x = padded(scope, x, _ZERO, [(0, 0), (0, 0), *params["padding"]])
        before = after = [0] * len(before)
    return scope.node(
        "Conv",
        x,
        kernel,
        kernel_shape=static(kernel.shape[2:]),
        strides=static(params["window_strides"]),
        dilations=static(params["rhs_dilation"]),
        pads=before + after,
        group=static([params["feature_group_count"]])[0],
    )


def _transposed(scope: Scope, operation: Operation, x: Value, kernel: Value) -> str:
    """Convolve an input that has gaps between its elements.

    ConvTranspose gives every position at which the kernel overlaps the input. JAX's padding and strides select from
    these, or add positions that hold 0.
    """
    params = operation.params
    (groups,) = static([params["feature_group_count"]])
    outputs, inputs_per_group, *window = static(kernel.shape)
    spatial = range(2, kernel.ndim)

    def rearranged(kernel: np.ndarray) -> np.ndarray:
        by_group = kernel.reshape(groups, outputs // groups, inputs_per_group, *window).swapaxes(1, 2)
        return by_group.reshape(-1, outputs // groups, *window)[:, :, *(np.s_[::-1] for _ in spatial)]

    kernel = scope.apply(rearranged, kernel) if kernel.array is None else Value.constant(rearranged(kernel.array))
    strides, dilations = static(params["lhs_dilation"]), static(params["rhs_dilation"])
    name = scope.node(
        "ConvTranspose", x, kernel, kernel_shape=window, strides=strides, dilations=dilations, group=groups
    )

    reaches = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    lengths = [
        (size - 1) * stride + 1 + reach for size, stride, reach in zip(x.shape[2:], strides, reaches, strict=True)
    ]
    widths = [
        (before - reach, after - reach) for (before, after), reach in zip(params["padding"], reaches, strict=True)
    ]
    result = Value.named(name, [x.shape[0], outputs, *lengths], np.float32)
    result = padded(scope, result, _ZERO, [(0, 0), (0, 0), *widths])
    return scope.name_of(sliced(scope, result, [0] * x.ndim, result.shape, [1, 1, *params["window_strides"]]))


RULES: dict[str, Rule] = {"dot_general": _dot_general, "conv_general_dilated": _convolution}
