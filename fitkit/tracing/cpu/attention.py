"""The rules for a program with attention: its sums, its maxima and the gradients of its kernels, all on matrices.

Left alone, XLA gives a softmax or a layer norm to a library that needs each broadcast operand written out in full. It
also transposes whole activations for a product that contracts several axes.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from fitkit.tracing.jaxpr import ArrayType, equations, shape_of

_LEAST_SCORES = 1 << 17  # With fewer scores in a layer, the gain does not repay the time that rewriting takes.
_LEAST_VALUES = 1 << 15
_LONGEST_ROW = 1024  # A product adds up its terms in turn, which would round a longer row's sum more coarsely.


def has_attention(jaxpr: core.Jaxpr) -> bool:
    """Return whether a jaxpr takes maxima, as a softmax does, of as many values as a large batched product gives."""
    product_sizes = set()
    softmax_sizes = set()
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if name == "dot_general":
            _, (batch_axes, _) = equation.params["dimension_numbers"]
            if batch_axes:
                product_sizes.add(math.prod(shape_of(equation.outvars[0])))
        elif name == "reduce_max":
            softmax_sizes.add(math.prod(shape_of(equation.invars[0])))
    return any(size >= _LEAST_SCORES for size in product_sizes & softmax_sizes)


def apply_rule(equation: core.JaxprEqn, operands: list[jax.Array]) -> jax.Array | None:
    """Return the result of an equation on large float32 arrays, or None if no rule here is for it."""
    rule = RULES.get(equation.primitive.name)
    if rule is None or equation.params.get("out_sharding") is not None:
        return None
    types: list[ArrayType] = [var.aval for var in (*equation.invars, *equation.outvars)]
    if any(kind.dtype != jnp.float32 or kind.size == 0 for kind in types) or types[0].size < _LEAST_VALUES:
        return None
    # A rule names every parameter. One that a later JAX adds is a TypeError here, and so is never ignored.
    params = {name: value for name, value in equation.params.items() if name != "out_sharding"}
    result = rule(*(jnp.asarray(operand) for operand in operands), **params)
    return None if result is None else result.reshape(shape_of(equation.outvars[0]))


def _sums(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array | None:
    """Sum over the last axes by a product with ones, or over the first axes as the columns of a matrix."""
    length = math.prod(x.shape[axis] for axis in axes)
    if _are_last(axes, x.shape) and length <= _LONGEST_ROW:
        return lax.dot(x.reshape(-1, length), jnp.ones(length, x.dtype), precision=lax.Precision.HIGHEST)
    if _are_last(_other_axes(axes, x.ndim), x.shape):
        return lax.optimization_barrier(x.reshape(length, -1)).sum(0)  # The barrier keeps the matrix a matrix.
    return None


def _maxima(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array | None:
    """Take the maxima over the last axes as those of the rows of a matrix."""
    if not _are_last(axes, x.shape):
        return None
    return x.reshape(-1, math.prod(x.shape[axis] for axis in axes)).max(1)


def _product(
    left: jax.Array,
    right: jax.Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    preferred_element_type: jnp.dtype | None,
) -> jax.Array | None:
    """Contract the first axes of both operands, as a kernel's gradient does, after joining them into one."""
    (left_axes, right_axes), (batch_axes, _) = dimension_numbers
    first_axes = tuple(range(len(left_axes)))
    if batch_axes or len(first_axes) < 2 or not tuple(left_axes) == tuple(right_axes) == first_axes:
        return None
    rows = math.prod(left.shape[axis] for axis in first_axes)
    over_rows = (((0,), (0,)), ((), ()))
    return lax.dot_general(
        left.reshape(rows, -1), right.reshape(rows, -1), over_rows, precision, preferred_element_type
    )


def _are_last(axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether there are other axes, and these come after all of them. Axes of length 1 do not count."""
    chosen = [axis for axis in axes if shape[axis] > 1]
    others = [axis for axis in _other_axes(axes, len(shape)) if shape[axis] > 1]
    return bool(chosen and others) and min(chosen) > max(others)


def _other_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


RULES: dict[str, Callable[..., jax.Array | None]] = {
    "reduce_sum": _sums,
    "reduce_max": _maxima,
    "dot_general": _product,
}
