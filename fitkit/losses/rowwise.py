"""Calls a user's function of `(outputs, targets)` without letting their shapes broadcast by accident.

With outputs of shape (n, 1) and targets of shape (n,), `outputs - targets` silently gives (n, n): it pairs every row
with every other. Yet `outputs[:, 0] - targets` needs exactly those shapes. Only a trace tells which kind a function
is. So a function gets the shapes as they are, unless its trace shows an accident that other trailing axes of 1 undo.
"""

import functools
from collections.abc import Callable, Collection

import jax
from jax.extend import core

from fitkit.base.tasks import Shape, same_but_for_trailing_ones, without_trailing_ones
from fitkit.base.trees import PyTree
from fitkit.errors import ShapeError
from fitkit.losses.pairings import MARKER_ROWS, Pairings, pairings_in
from fitkit.losses.sums import with_row_count

RowFunction = Callable[[PyTree, PyTree], PyTree]
_ShapePair = tuple[Shape, Shape]  # The shape of the outputs, then that of the targets.

# What a function raises when it is given shapes that it was not written for.
_SHAPE_FAILURES = (TypeError, ValueError, IndexError, AssertionError)


def name_of(function: object) -> str:
    """Return a callable's name, looking through `functools.partial`. A callable object goes by its class's name."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def call_aligned(function: RowFunction, outputs: PyTree, targets: PyTree) -> PyTree:
    """Call `function`, adding or dropping trailing axes of 1 only if it cannot take the shapes as they are."""
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        return _call_on_trees(function, outputs, targets)
    if outputs.shape == targets.shape == without_trailing_ones(outputs.shape):
        return function(outputs, targets)

    best: Pairings | None = None
    failures: list[Exception] = []
    for shapes in _candidate_shapes(outputs.shape, targets.shape):
        try:
            pairings = _try_shapes(function, outputs, targets, shapes)
        except _SHAPE_FAILURES as error:
            failures.append(error)
            continue
        if best is None or pairings.mends(best):
            best = pairings
            output_shape, target_shape = shapes
        if not best.suspect:
            break
    if best is None:
        return _call_unaligned(function, outputs, targets, failures[0])
    return function(outputs.reshape(output_shape), targets.reshape(target_shape))


def _candidate_shapes(outputs: Shape, targets: Shape) -> list[_ShapePair]:
    """Return the distinct ways to shape the two arrays, the least changed first."""
    candidates = [(outputs, targets)]
    if same_but_for_trailing_ones(outputs, targets):
        candidates.append((outputs, outputs))
    candidates.append((outputs, without_trailing_ones(targets)))
    candidates.append((without_trailing_ones(outputs), without_trailing_ones(targets)))
    return list(dict.fromkeys(candidates))


def _try_shapes(function: RowFunction, outputs: jax.Array, targets: jax.Array, shapes: _ShapePair) -> Pairings:
    """Return how the function pairs rows with each other at these shapes. Raise if the shapes do not fit."""
    output_shape, target_shape = shapes
    output_spec = jax.ShapeDtypeStruct(output_shape, outputs.dtype)
    target_spec = jax.ShapeDtypeStruct(target_shape, targets.dtype)
    jaxpr = _trace_with_marker_rows(function, output_spec, target_spec)
    if not same_but_for_trailing_ones(output_shape, target_shape) and _subtracts_its_arguments(jaxpr):
        raise TypeError("it subtracts one from the other. If that broadcast is meant, use jnp.broadcast_to.")
    return pairings_in(jaxpr)


def _call_unaligned(function: RowFunction, outputs: jax.Array, targets: jax.Array, failure: Exception) -> PyTree:
    """Call a function whose every trace failed, if that is safe. Otherwise explain `failure`, the first of them.

    A function written for one batch size fails with the marker rows, yet works on the real batch. But so does a
    true mismatch, when the number of rows happens to be 1 or the size of another axis.
    """
    is_refused_broadcast = "broadcast_to" in str(failure)
    may_match_by_chance = len(outputs) in (1, *outputs.shape[1:], *targets.shape[1:])
    if not is_refused_broadcast and not may_match_by_chance:
        try:
            return function(outputs, targets)
        except _SHAPE_FAILURES as error:
            failure = error
    if isinstance(failure, jax.errors.JAXTypeError):
        raise failure
    reason = str(failure).replace(str(MARKER_ROWS), "rows")
    raise ShapeError(
        f"{name_of(function)} cannot compare outputs of shape {outputs.shape} with targets of shape "
        f"{targets.shape}: {reason}\nChange the model's last layer, the targets or the function."
    ) from failure


def _call_on_trees(function: RowFunction, outputs: PyTree, targets: PyTree) -> PyTree:
    """Call `function` on pytrees. Drop the trailing axes of 1 of all arrays, or of some, if that undoes an accident."""
    leaves, structure = jax.tree.flatten((outputs, targets))
    columns = [index for index, leaf in enumerate(leaves) if leaf.shape != without_trailing_ones(leaf.shape)]
    if not columns:
        return function(outputs, targets)

    def arguments(squeezed: Collection[int]) -> tuple[PyTree, PyTree]:
        return jax.tree.unflatten(
            structure, [_squeeze(leaf) if index in squeezed else leaf for index, leaf in enumerate(leaves)]
        )

    def pairings_with(squeezed: Collection[int]) -> Pairings | None:
        try:
            return pairings_in(_trace_with_marker_rows(function, *arguments(squeezed)))
        except _SHAPE_FAILURES:
            return None

    chosen: set[int] = set()
    best = pairings_with(chosen)
    for further in (set(columns), *({index} for index in columns)):
        if best is None or not best.suspect:
            break
        pairings = pairings_with(chosen | further)
        if pairings is not None and pairings.mends(best):
            best = pairings
            chosen |= further
    return function(*arguments(chosen))


def _squeeze(array: jax.Array) -> jax.Array:
    return array.reshape(without_trailing_ones(array.shape))


def _trace_with_marker_rows(function: RowFunction, outputs: PyTree, targets: PyTree) -> core.Jaxpr:
    output_specs, target_specs = with_row_count((outputs, targets), MARKER_ROWS)
    # JAX caches traces by function. A new lambda keeps the user's function, which may be unhashable, out of that.
    trace = jax.make_jaxpr(lambda outputs, targets: function(outputs, targets))
    return trace(output_specs, target_specs).jaxpr


def _subtracts_its_arguments(jaxpr: core.Jaxpr) -> bool:
    """Return whether one argument is subtracted from the other, with nothing but casts before that."""
    argument_of = {id(var): position for position, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        arguments = [argument_of.get(id(var)) for var in equation.invars]
        if equation.primitive.name == "convert_element_type" and arguments[0] is not None:
            argument_of[id(equation.outvars[0])] = arguments[0]
        if equation.primitive.name == "sub" and set(arguments) == {0, 1}:
            return True
    return False
