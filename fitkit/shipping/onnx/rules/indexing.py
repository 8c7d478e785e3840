"""Reading and writing at indices that the model computes, with JAX's treatment of those that are out of range."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.rules.elementwise import wrapped
from fitkit.shipping.onnx.rules.shapes import sliced
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Shape, Size, Value, is_static

_SCATTERS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-sub": "add",
    "scatter-mul": "mul",
    "scatter-min": "min",
    "scatter-max": "max",
}


@dataclass(frozen=True)
class _Windows:
    """The windows of an array that a gather reads, or that a scatter writes. Each index vector places one.

    Attributes:
        array_shape: The shape of the array.
        sizes: A window's size along each axis of the array.
        indexed_axes: The axis of the array that each number of an index vector refers to.
        paired_axes: For each axis of the array that vmap has added, the matching axis of the indices.
        shape: The shape of all the windows together, which is that of the gather's result or the scatter's updates.
        window_axes: For each axis of `shape` that runs within a window, the matching axis of the array.
    """

    array_shape: Shape
    sizes: Sequence[Size]
    indexed_axes: Sequence[int]
    paired_axes: dict[int, int]
    shape: Shape
    window_axes: dict[int, int]

    def starts(self, indices: Any) -> dict[int, Any]:
        """Return where the windows start along each indexed axis, once they are moved inside the array."""
        return {axis: _clipped(start, last) for axis, start, last in self._components(indices)}

    def are_inside(self, indices: Any) -> Any:
        """Return, for each element, whether its window lies wholly inside the array."""
        tests = [(start >= 0) & (start <= last) for _, start, last in self._components(indices)]
        return self._for_each_element(functools.reduce(jnp.logical_and, tests, jnp.ones(indices.shape[:-1], bool)))

    def places(self, indices: Any) -> Any:
        """Return the place of each element in the flattened array."""
        batch_shape = indices.shape[:-1]
        pairs = {axis: lax.broadcasted_iota(int, batch_shape, paired) for axis, paired in self.paired_axes.items()}
        corners = self._flattened(self.starts(indices) | pairs, batch_shape)
        offsets = {axis: lax.broadcasted_iota(int, self.shape, own) for own, axis in self.window_axes.items()}
        return self._for_each_element(corners) + self._flattened(offsets, self.shape)

    def _components(self, indices: Any) -> list[tuple[int, Any, Size]]:
        """Return each indexed axis, with the starts along it and the last start at which a window fits."""
        components = []
        for position, axis in enumerate(self.indexed_axes):
            start = lax.index_in_dim(indices, position, axis=indices.ndim - 1, keepdims=False).astype(int)
            components.append((axis, start, self.array_shape[axis] - self.sizes[axis]))
        return components

    def _flattened(self, coordinates: dict[int, Any], shape: Shape) -> Any:
        terms = [along * math.prod(self.array_shape[axis + 1 :]) for axis, along in coordinates.items()]
        return functools.reduce(jnp.add, terms) if terms else jnp.zeros(shape, int)

    def _for_each_element(self, of_windows: Any) -> Any:
        batch_axes = [axis for axis in range(len(self.shape)) if axis not in self.window_axes]
        return lax.broadcast_in_dim(of_windows, self.shape, batch_axes)


def _clipped(start: Any, last: Size) -> Any:
    return jnp.minimum(jnp.maximum(start.astype(int), 0), jnp.asarray(last, int))


def _gather(scope: Scope, operation: Operation, x: Value, indices: Value) -> Value:
    numbers = operation.params["dimension_numbers"]
    kept = [axis for axis in range(x.ndim) if axis not in numbers.collapsed_slice_dims + numbers.operand_batching_dims]
    windows = _Windows(
        array_shape=x.shape,
        sizes=operation.params["slice_sizes"],
        indexed_axes=numbers.start_index_map,
        paired_axes=dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
        shape=operation.shape,
        window_axes=dict(zip(numbers.offset_dims, kept, strict=True)),
    )
    if indices.ndim == 1:
        starts = scope.apply(windows.starts, indices)
        result = scope.reshape(_window_at(scope, x, starts, windows.sizes), operation.shape)
    elif len(windows.indexed_axes) == 1 and windows.indexed_axes[0] not in kept and not windows.paired_axes:
        result = _take(scope, x, indices, windows)
    else:
        name = scope.node("Gather", scope.reshape(x, [math.prod(x.shape)]), scope.apply(windows.places, indices))
        result = Value.named(name, operation.shape, x.dtype)
    if operation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    are_inside = scope.apply(windows.are_inside, indices)
    if isinstance(are_inside.source, np.ndarray) and are_inside.source.all():
        return result
    return scope.apply(jnp.where, are_inside, result, Value.constant(operation.params["fill_value"], x.dtype))


def _take(scope: Scope, x: Value, indices: Value, windows: _Windows) -> Value:
    """Gather along one axis, as an embedding does."""
    (axis,) = windows.indexed_axes
    limits = [*windows.sizes[:axis], x.shape[axis], *windows.sizes[axis + 1 :]]
    x = sliced(scope, x, [0] * x.ndim, limits)
    starts = scope.apply(windows.starts, indices)[axis]
    name = scope.node("Gather", x, starts, axis=int(axis))

    # Gather puts the axes of the indices where the indexed axis was, and keeps the others.
    batch_axes = [own for own in range(len(windows.shape)) if own not in windows.window_axes]
    before = [own for own, other in windows.window_axes.items() if other < axis]
    after = [own for own, other in windows.window_axes.items() if other > axis]
    order = [*before, *batch_axes, *after]
    taken = Value.named(name, [*limits[:axis], *starts.shape, *limits[axis + 1 :]], x.dtype)
    return scope.transpose(scope.reshape(taken, [windows.shape[own] for own in order]), np.argsort(order).tolist())


def _window_at(scope: Scope, x: Value, starts: dict[int, Value], sizes: Sequence[Size]) -> Value:
    """Return one window of `x`. It starts at 0 along the axes that `starts` lacks."""
    known = [starts[axis].number if axis in starts and sizes[axis] != x.shape[axis] else 0 for axis in range(x.ndim)]
    limits = [x.shape[axis] if start is None else start + sizes[axis] for axis, start in enumerate(known)]
    name = scope.name_of(sliced(scope, x, [start or 0 for start in known], limits))
    for axis in (axis for axis, start in enumerate(known) if start is None):
        first = scope.reshape(scope.cast(starts[axis], np.int64), [1])
        name = scope.node("Slice", name, first, scope.node("Add", first, scope.sizes([sizes[axis]])), np.array([axis]))
    return Value.named(name, sizes, x.dtype)


def _dynamic_slice(scope: Scope, operation: Operation, x: Value, *starts: Value) -> Value:
    clipped = {}
    for axis, start in enumerate(starts):
        last = x.shape[axis] - operation.shape[axis]
        if start.number is not None and is_static([last]):
            clipped[axis] = Value.constant(min(max(start.number, 0), last))
        else:
            clipped[axis] = scope.apply(functools.partial(_clipped, last=last), start)
    return _window_at(scope, x, clipped, operation.shape)


def _dynamic_update_slice(scope: Scope, operation: Operation, x: Value, update: Value, *starts: Value) -> Value:
    if update.shape == x.shape:
        return update
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)

    def as_scatter(x: Any, update: Any, *starts: Any) -> Any:
        return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")

    return scope.apply(as_scatter, x, update, *starts)


def _scatter(scope: Scope, operation: Operation, x: Value, indices: Value, updates: Value) -> Value:
    """Write single elements into the flattened array, since onnxruntime's ScatterND races where indices repeat."""
    if operation.name == "scatter" and operation.params["update_jaxpr"] is not None:
        raise NotCovered("with a function, as in .at[].apply")
    numbers = operation.params["dimension_numbers"]
    kept = [axis for axis in range(x.ndim) if axis not in numbers.inserted_window_dims + numbers.operand_batching_dims]
    own_axes = dict(zip(kept, numbers.update_window_dims, strict=True))
    windows = _Windows(
        array_shape=x.shape,
        sizes=[updates.shape[own_axes[axis]] if axis in own_axes else 1 for axis in range(x.ndim)],
        indexed_axes=numbers.scatter_dims_to_operand_dims,
        paired_axes=dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)),
        shape=updates.shape,
        window_axes={own: axis for axis, own in own_axes.items()},
    )
    size = math.prod(x.shape)

    def flattened(x: Any, indices: Any, updates: Any) -> tuple[Any, Any, Any]:
        places = windows.places(indices)
        if operation.params["mode"] != lax.GatherScatterMode.CLIP:  # What is dropped goes to a spare last element.
            places = jnp.where(windows.are_inside(indices), places, jnp.asarray(size, int))
        updates = -updates if operation.name == "scatter-sub" else updates
        return jnp.append(x, jnp.zeros(1, x.dtype)), places.ravel(), updates.ravel()

    name = scope.node(
        "ScatterElements", *scope.apply(flattened, x, indices, updates), reduction=_SCATTERS[operation.name]
    )
    written = sliced(scope, Value.named(name, [size + 1], x.dtype), [0], [size])
    return wrapped(scope, scope.reshape(written, x.shape))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SCATTERS, _scatter),
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
