"""Calling a user's function of (outputs, targets) without letting shapes broadcast by accident."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fitkit.base.tasks import Shape, same_but_for_trailing_ones, without_trailing_ones
from fitkit.errors import ShapeError
from fitkit.tracing.jaxpr import equations, shape_of

RowFunction = Callable[[Any, Any], Any]

# A row count that no other axis is likely to have, so the rows can be followed through a trace.
_TELLTALE_ROWS = 7919


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def call_aligned(function: RowFunction, outputs: Any, targets: Any) -> Any:
    """Call `function`, adding or dropping trailing axes of 1 only if it cannot take the shapes as they are.

    `outputs - targets` on (n, 1) and (n,) silently gives (n, n), while `outputs[:, 0] - targets` needs just
    those shapes. Only a trace of the function tells which kind it is.
    """
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        return _call_on_trees(function, outputs, targets)
    given = (outputs.shape, targets.shape)
    if outputs.shape == targets.shape == without_trailing_ones(outputs.shape):
        return function(outputs, targets)
    squeezed = (without_trailing_ones(outputs.shape), without_trailing_ones(targets.shape))
    widened = [(outputs.shape, outputs.shape)] if same_but_for_trailing_ones(*given) else []
    pairings, failure = {}, None
    for shapes in dict.fromkeys([given, *widened, (given[0], squeezed[1]), squeezed]):
        try:
            pairings[shapes] = _row_pairings(function, shapes, (outputs.dtype, targets.dtype))
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            failure = failure or error
        if pairings.get(shapes) == 0:
            break
    if pairings:
        output_shape, target_shape = min(pairings, key=pairings.__getitem__)
        return function(outputs.reshape(output_shape), targets.reshape(target_shape))
    # A function written for one batch size fails above yet works; so does a mismatch hidden by chance.
    if "broadcast_to" not in str(failure) and len(outputs) not in (1, *outputs.shape[1:], *targets.shape[1:]):
        try:
            return function(outputs, targets)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            failure = error
    if isinstance(failure, jax.errors.JAXTypeError):
        raise failure
    reason = str(failure).replace(str(_TELLTALE_ROWS), "rows")
    raise ShapeError(
        f"{name_of(function)} cannot compare outputs of shape {outputs.shape} with targets of shape "
        f"{targets.shape}: {reason}\nChange the model's last layer, the targets or the function."
    ) from failure


def _call_on_trees(function: RowFunction, *trees: Any) -> Any:
    """Drop all trailing axes of 1 if, and only if, that pairs fewer rows with each other."""
    squeezed = jax.tree.map(lambda leaf: leaf.reshape(without_trailing_ones(leaf.shape)), trees)
    if jax.tree.map(jnp.shape, squeezed) != jax.tree.map(jnp.shape, trees):
        with contextlib.suppress(TypeError, ValueError, IndexError, AssertionError):
            given, other = (_count_pairings(_trace_rows(function, *arguments)) for arguments in (trees, squeezed))
            trees = squeezed if other < given else trees
    return function(*trees)


def _trace_rows(function: RowFunction, *arguments: Any) -> Any:
    specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((_TELLTALE_ROWS, *leaf.shape[1:]), leaf.dtype), arguments)
    return jax.make_jaxpr(lambda outputs, targets: function(outputs, targets))(*specs).jaxpr


def _row_pairings(function: RowFunction, shapes: tuple[Shape, Shape], dtypes: tuple[Any, Any]) -> int:
    """Count the operations that pair every row with every other."""
    jaxpr = _trace_rows(function, *map(jax.ShapeDtypeStruct, shapes, dtypes))
    if not same_but_for_trailing_ones(*shapes) and _subtracts_its_arguments(jaxpr):
        raise TypeError("it subtracts one from the other. If that broadcast is meant, use jnp.broadcast_to.")
    return _count_pairings(jaxpr)


def _count_pairings(jaxpr: Any) -> int:
    results = (result for equation in equations(jaxpr) for result in equation.outvars)
    return sum(shape_of(result).count(_TELLTALE_ROWS) > 1 for result in results)


def _subtracts_its_arguments(jaxpr: Any) -> bool:
    origin = {id(var): place for place, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        sources = [origin.get(id(var)) for var in equation.invars]
        if equation.primitive.name == "convert_element_type" and sources[0] is not None:
            origin[id(equation.outvars[0])] = sources[0]
        if equation.primitive.name == "sub" and set(sources) == {0, 1}:
            return True
    return False
