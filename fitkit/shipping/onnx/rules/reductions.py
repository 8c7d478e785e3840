"""Sums, products and extremes along axes, and their running forms."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.rules.elementwise import wrapped
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Value, static

_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
_OF_BOOLEANS = {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}
_RUNNING: dict[str, Callable[[Any, Any], Any]] = {
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


def _reduce(scope: Scope, operation: Operation, x: Value) -> Value:
    if not operation.params["axes"]:
        return x
    if operation.name in _OF_BOOLEANS and x.dtype != bool:
        raise NotCovered("on integers")
    op = (_REDUCTIONS | _OF_BOOLEANS)[operation.name]
    axes = scope.sizes(operation.params["axes"])
    numbers = scope.cast(x, np.int32) if x.dtype == bool else x
    name = scope.node(op, numbers, axes, keepdims=0)
    if x.is_float and op in ("ReduceMax", "ReduceMin"):
        # Runtimes may pass over a NaN. The sum of the absolute values is NaN only if there is one.
        total = scope.node("ReduceL1", x, axes, keepdims=0)
        name = scope.node("Where", scope.node("IsNaN", total), total, name)
    result = Value.named(name, operation.shape, numbers.dtype)
    return scope.apply(lambda count: count > 0, result) if x.dtype == bool else wrapped(scope, result)


def _cumulative_sum(scope: Scope, operation: Operation, x: Value) -> Value:
    name = scope.node("CumSum", x, np.int64(operation.params["axis"]), reverse=int(operation.params["reverse"]))
    return wrapped(scope, Value.of(name, x))


def _running(scope: Scope, operation: Operation, x: Value) -> Value:
    """Combine each element with the one 1, 2, 4 and so on places before it, since ONNX has only a running sum."""
    axis = operation.params["axis"]
    (length,) = static([x.shape[axis]])
    reversed_axes = [axis] if operation.params["reverse"] else []

    def by_doubling(x: Any) -> Any:
        x = lax.rev(x, reversed_axes)
        for power in range((length - 1).bit_length()):
            finished, later = jnp.split(x, [2**power], axis)
            earlier = lax.slice_in_dim(x, 0, length - 2**power, axis=axis)
            x = jnp.concatenate([finished, _RUNNING[operation.name](earlier, later)], axis)
        return lax.rev(x, reversed_axes)

    return scope.apply(by_doubling, x)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS | _OF_BOOLEANS, _reduce),
    **dict.fromkeys(_RUNNING, _running),
    "cumsum": _cumulative_sum,
}
