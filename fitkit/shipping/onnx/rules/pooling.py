"""The maximum, the minimum or the sum of each window of an array."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Value, is_static, static
from fitkit.tracing.jaxpr import open_jaxpr

_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}
_KINDS = {"reduce_window_sum": "add", "reduce_window_max": "max", "reduce_window_min": "min"}


def _pool(scope: Scope, operation: Operation, x: Value) -> Value:
    kind = _KINDS[operation.name]
    params = operation.params
    settings = list(zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True))
    axes = [axis for axis, setting in enumerate(settings) if setting != (1, 1, (0, 0))]
    has_operator = (
        x.is_float
        and x.dtype != np.float64
        and kind != "min"
        and 1 <= len(axes) <= 3
        and set(params["base_dilation"]) | set(params["window_dilation"]) == {1}
        and all(is_static([size, *pads]) and 0 <= min(pads) <= max(pads) < size for size, _, pads in settings)
    )
    if has_operator:
        return _with_operator(scope, operation, x, axes)
    return scope.apply(functools.partial(_from_slices, kind, params), x, Value.constant(_neutral(kind, x), x.dtype))


def _with_operator(scope: Scope, operation: Operation, x: Value, axes: list[int]) -> Value:
    """Use MaxPool or AveragePool, which take two axes that are not pooled, and then the others."""
    params = operation.params
    others = [axis for axis in range(x.ndim) if axis not in axes]
    x = scope.transpose(x, others + axes)
    leading = x.shape[: len(others)]
    batch_and_channels = [math.prod(leading[:1]), math.prod(leading[1:])]
    x = scope.reshape(x, [*batch_and_channels, *x.shape[len(others) :]])
    window = {
        "kernel_shape": static([params["window_dimensions"][axis] for axis in axes]),
        "strides": static([params["window_strides"][axis] for axis in axes]),
        "pads": static([params["padding"][axis][side] for side in (0, 1) for axis in axes]),
    }
    if operation.name == "reduce_window_max":
        # MaxPool passes over a NaN, so we add a term that is NaN where the window has one, and 0 elsewhere. A second
        # reader of `x` also keeps older versions of onnxruntime from dropping a padding with zeros before the MaxPool.
        finite_or_nan = scope.node("AveragePool", scope.node("Tanh", x), **window)
        name = scope.node("Add", scope.node("MaxPool", x, **window), scope.node("Mul", finite_or_nan, x.scalar(0)))
    else:
        # Scaling first keeps older versions of onnxruntime from merging in a padding that is wider than the window.
        scaled = scope.node("Mul", x, x.scalar(math.prod(window["kernel_shape"])))
        name = scope.node("AveragePool", scaled, count_include_pad=1, **window)
    lengths = [operation.shape[axis] for axis in axes]
    result = scope.reshape(Value.named(name, [*batch_and_channels, *lengths], x.dtype), [*leading, *lengths])
    return scope.transpose(result, np.argsort(others + axes).tolist())


def _from_slices(kind: str, params: dict[str, Any], x: Any, fill: Any) -> Any:
    """Combine shifted slices, along one axis after another. This covers every dtype, padding and dilation."""
    spacing = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, fill, [(before, after, factor - 1) for (before, after), factor in spacing])
    for axis, size in enumerate(static(params["window_dimensions"])):
        dilation, stride = params["window_dilation"][axis], params["window_strides"][axis]
        span = x.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        parts = [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]
        x = functools.reduce(_COMBINERS[kind], parts)
    return x


def _neutral(kind: str, x: Value) -> float:
    """Return the number that changes no result, with which the array is padded."""
    if kind == "add":
        return 0
    if x.dtype == bool:
        return kind == "min"
    least, greatest = (-np.inf, np.inf) if x.is_float else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return least if kind == "max" else greatest


def _pool_with_function(scope: Scope, operation: Operation, *operands: Value) -> list[Value]:
    """Translate what JAX records when it does not recognise the function or the initial value."""
    jaxpr = open_jaxpr(operation.params["jaxpr"])
    kind = jaxpr.eqns[0].primitive.name if len(jaxpr.eqns) == 1 else None
    if len(operands) != 2 or kind not in _COMBINERS or set(map(id, jaxpr.eqns[0].invars)) != set(map(id, jaxpr.invars)):
        raise NotCovered("with a function other than a sum, a product, a maximum or a minimum")

    def pool(x: Any, initial: Any) -> Any:
        return _COMBINERS[kind](_from_slices(kind, operation.params, x, initial), initial)

    return [scope.apply(pool, *operands)]


RULES: dict[str, Rule] = {**dict.fromkeys(_KINDS, _pool), "reduce_window": _pool_with_function}
