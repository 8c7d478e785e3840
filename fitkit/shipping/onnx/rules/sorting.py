"""Sorting, and finding the greatest elements. As in JAX, the earlier of two equal elements comes first."""

import numpy as np

from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Size, Value

_GREATEST = np.finfo(np.float64).max
_TOTAL_COMPARISONS = {"eq_to": "Equal", "lt_to": "Less", "le_to": "LessOrEqual"}


def _key(scope: Scope, x: Value, nan_as: float = np.inf) -> str:
    """Return numbers that are in the same order as `x`, and in which NaN lies beyond one of the infinities."""
    if not x.is_float:
        return scope.name_of(scope.cast(x, np.int32) if x.dtype == bool else x)
    finite = scope.node("Clip", scope.cast(x, np.float64), -_GREATEST, _GREATEST)
    return scope.node("Where", scope.node("IsNaN", x), np.float64(nan_as), finite)


def _total_key(scope: Scope, x: Value) -> str:
    """Return a key in which -0.0 also lies below 0.0."""
    if not x.is_float:
        return _key(scope, x)
    is_minus_zero = scope.apply(lambda x: (x == 0) & (1 / x < 0), x)
    return scope.node("Where", is_minus_zero, -np.finfo(np.float64).tiny, _key(scope, x))


def _compare_totally(scope: Scope, operation: Operation, x: Value, y: Value) -> str:
    return scope.node(_TOTAL_COMPARISONS[operation.name], _total_key(scope, x), _total_key(scope, y))


def _first_places(scope: Scope, key: str, count: Size, axis: int, *, descending: bool) -> str:
    counts = scope.sizes([count])
    return scope.graph.node_with_results("TopK", 2, key, counts, axis=axis, largest=int(descending))[1]


def _sort(scope: Scope, operation: Operation, *operands: Value) -> list[str]:
    axis = int(operation.params["dimension"])
    length = operation.shape[axis]
    *major_keys, minor_key = (_key(scope, x) for x in operands[: operation.params["num_keys"]])
    order = _first_places(scope, minor_key, length, axis, descending=False)
    for key in reversed(major_keys):
        arranged = scope.node("GatherElements", key, order, axis=axis)
        places = _first_places(scope, arranged, length, axis, descending=False)
        order = scope.node("GatherElements", order, places, axis=axis)
    return [scope.node("GatherElements", x, order, axis=axis) for x in operands]


def _top_k(scope: Scope, operation: Operation, x: Value) -> list[str | Value]:
    axis = int(operation.params.get("axis", x.ndim - 1))
    places = _first_places(scope, _total_key(scope, x), operation.params["k"], axis, descending=True)
    indices = scope.cast(Value.named(places, operation.shape, np.int64), operation.results[1].dtype)
    return [scope.node("GatherElements", x, places, axis=axis), indices]


def _place_of_extreme(scope: Scope, operation: Operation, x: Value) -> Value:
    op, nan_as = ("ArgMax", np.inf) if operation.name == "argmax" else ("ArgMin", -np.inf)
    (axis,) = operation.params["axes"]
    places = scope.node(op, _key(scope, x, nan_as), axis=int(axis), keepdims=0)
    return scope.cast(Value.named(places, operation.shape, np.int64), operation.dtype)


RULES: dict[str, Rule] = {
    "eq_to": _compare_totally,
    "lt_to": _compare_totally,
    "le_to": _compare_totally,
    "sort": _sort,
    "top_k": _top_k,
    "argmax": _place_of_extreme,
    "argmin": _place_of_extreme,
}
