"""The operations that only move, repeat, cut or pad elements."""

import itertools
from collections.abc import Sequence

import numpy as np

from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Size, Value, is_static

# These say something about gradients or devices, and leave the numbers as they are.
_IDENTITIES = ("copy", "stop_gradient", "name", "sharding_constraint", "reshard", "mesh_cast", "layout_constraint")
_BEFORE_FIRST = np.iinfo(np.int64).min


def sliced(scope: Scope, x: Value, starts: Sequence[Size], limits: Sequence[Size], steps: Sequence[int] = ()) -> Value:
    """Return `x[start:limit:step]` along each axis."""
    steps = steps or [1] * x.ndim
    axes = [axis for axis in range(x.ndim) if (starts[axis], limits[axis], steps[axis]) != (0, x.shape[axis], 1)]
    if not axes:
        return x
    first, last, step = (scope.sizes([numbers[axis] for axis in axes]) for numbers in (starts, limits, steps))
    shape = [(limit - start + step - 1) // step for start, limit, step in zip(starts, limits, steps, strict=True)]
    return Value.named(scope.node("Slice", x, first, last, scope.sizes(axes), step), shape, x.dtype)


def padded(scope: Scope, x: Value, fill: Value, widths: Sequence[tuple[Size, Size]]) -> Value:
    """Return `x` with so many elements added before and after each axis. A negative number removes elements."""
    added = [[-_negative_part(-width) for width in pair] for pair in widths]
    if any(width != 0 for pair in added for width in pair):
        before, after = zip(*added, strict=True)
        shape = [size + sum(pair) for size, pair in zip(x.shape, added, strict=True)]
        x = Value.named(scope.node("Pad", x, scope.sizes([*before, *after]), fill), shape, x.dtype)
    starts = [-_negative_part(before) for before, _ in widths]
    limits = [size + _negative_part(after) for size, (_, after) in zip(x.shape, widths, strict=True)]
    return sliced(scope, x, starts, limits)


def _negative_part(size: Size) -> Size:
    return min(int(size), 0) if is_static([size]) else size.min(0)


def _pad(scope: Scope, operation: Operation, x: Value, fill: Value) -> Value:
    config = operation.params["padding_config"]
    for axis, (_, _, between) in enumerate(config):
        if between and x.shape[axis] != 0:
            x = _spread_out(scope, x, fill, axis, between)
    return padded(scope, x, fill, [(before, after) for before, after, _ in config])


def _spread_out(scope: Scope, x: Value, fill: Value, axis: int, between: int) -> Value:
    """Return `x` with `between` new elements between each two neighbours along an axis."""
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    x = scope.reshape(x, [*outer, length, 1, *inner])
    x = padded(scope, x, fill, [(0, between if index == axis + 1 else 0) for index in range(x.ndim)])
    x = scope.reshape(x, [*outer, length * (between + 1), *inner])
    return padded(scope, x, fill, [(0, -between if index == axis else 0) for index in range(x.ndim)])


def _broadcast(scope: Scope, operation: Operation, x: Value) -> Value:
    axes = operation.params["broadcast_dimensions"]
    if list(axes) != sorted(axes):
        x = scope.transpose(x, np.argsort(axes).tolist())
    sizes = dict(zip(sorted(axes, reverse=True), reversed(x.compact_shape), strict=False))
    placed = [sizes.get(axis, 1) for axis in range(len(operation.shape))]
    if tuple(placed) != operation.shape:
        placed = list(itertools.dropwhile(lambda size: size == 1, placed))
    compact = scope.reshape(Value(x.source, x.compact_shape, x.dtype, x.compact_shape), placed)
    return Value(compact.source, operation.shape, x.dtype, compact.shape)


def _reshape(scope: Scope, operation: Operation, x: Value) -> Value:
    if operation.name == "reshape" and operation.params["dimensions"] is not None:
        x = scope.transpose(x, operation.params["dimensions"])
    return scope.reshape(x, operation.shape)


def _slice(scope: Scope, operation: Operation, x: Value) -> Value:
    params = operation.params
    return sliced(scope, x, params["start_indices"], params["limit_indices"], params["strides"] or ())


def _reverse(scope: Scope, operation: Operation, x: Value) -> Value | str:
    axes = operation.params["dimensions"]
    if not axes:
        return x
    backwards = scope.sizes([-1] * len(axes))
    return scope.node("Slice", x, backwards, scope.sizes([_BEFORE_FIRST] * len(axes)), scope.sizes(axes), backwards)


def _concatenate(scope: Scope, operation: Operation, *parts: Value) -> str:
    return scope.node("Concat", *parts, axis=int(operation.params["dimension"]))


def _stack(scope: Scope, operation: Operation, *parts: Value) -> str:
    axis = int(operation.params["axis"])
    return scope.node("Concat", *(scope.node("Unsqueeze", part, np.array([axis])) for part in parts), axis=axis)


def _split(scope: Scope, operation: Operation, x: Value) -> list[str]:
    sizes = operation.params["sizes"]
    axis = int(operation.params["axis"])
    return scope.graph.node_with_results("Split", len(sizes), scope.name_of(x), scope.sizes(sizes), axis=axis)


def _unstack(scope: Scope, operation: Operation, x: Value) -> list[str]:
    axis = int(operation.params["axis"])
    return [scope.node("Gather", x, np.int64(index), axis=axis) for index in range(len(operation.results))]


def _iota(scope: Scope, operation: Operation) -> Value:
    axis = operation.params["dimension"]
    length = operation.shape[axis]
    numbers = scope.node("Range", np.int64(0), scope.node("Squeeze", scope.sizes([length])), np.int64(1))
    column = scope.cast(Value.named(numbers, [length], np.int64), operation.dtype)
    column = scope.reshape(column, [length] + [1] * (len(operation.shape) - axis - 1))
    return Value(column.source, operation.shape, operation.dtype, column.shape)


def _size_as_number(scope: Scope, operation: Operation) -> Value:
    number = scope.node("Squeeze", scope.sizes([operation.params["dim"]]))
    return scope.cast(Value.named(number, (), np.int64), operation.dtype)


def _uninitialised(scope: Scope, operation: Operation) -> Value:
    return Value.zeros(operation.shape, operation.dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda scope, operation, x: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda scope, operation, *operands: operands),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("empty", "empty2"), _uninitialised),
    "transpose": lambda scope, operation, x: scope.transpose(x, operation.params["permutation"]),
    "tile": lambda scope, operation, x: scope.node("Tile", x, scope.sizes(operation.params["reps"])),
    "broadcast_in_dim": _broadcast,
    "pad": _pad,
    "slice": _slice,
    "rev": _reverse,
    "concatenate": _concatenate,
    "stack": _stack,
    "split": _split,
    "unstack": _unstack,
    "iota": _iota,
    "dim_as_value": _size_as_number,
}
