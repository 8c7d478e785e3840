"""Arithmetic, comparisons, logic and conversions, which work on each element alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.shipping.onnx.graph import Operand
from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Value, working_dtype

_DIRECT = {name: name.capitalize() for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "sign")}
_FLOAT32_ONLY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf")
_ARITHMETIC = {"add": "Add", "add_any": "Add", "mul": "Mul", "neg": "Neg", "abs": "Abs"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def elementwise(scope: Scope, op: str, *operands: Value | Operand, dtype: Any = None, **attributes: Any) -> Value:
    """Add an operator that broadcasts its operands. The result has the dtype of the last `Value`, or else `dtype`."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    names = [scope.compact_name_of(operand) if isinstance(operand, Value) else operand for operand in operands]
    return Value(
        scope.node(op, *names, **attributes),
        lax.broadcast_shapes(*(value.shape for value in values)),
        np.dtype(dtype or values[-1].dtype),
        lax.broadcast_shapes(*(value.compact_shape for value in values)),
    )


def wrapped(scope: Scope, x: Value) -> Value:
    """Return an integer after the overflow of its own type, which may be narrower than the one it was computed in."""
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == working_dtype(x.dtype):
        return x
    limits = jnp.iinfo(x.dtype)
    above_least = elementwise(scope, "Sub", x, x.scalar(limits.min))
    low_bits = elementwise(scope, "BitwiseAnd", above_least, x.scalar(limits.max - limits.min))
    return elementwise(scope, "Add", low_bits, x.scalar(limits.min))


def written_as(function: Callable[..., Any]) -> Rule:
    """Return the rule that translates a JAX function of the operands in place of the operation."""
    return lambda scope, operation, *operands: scope.apply(function, *operands)


def _direct(scope: Scope, operation: Operation, x: Value) -> Value:
    return elementwise(scope, _DIRECT[operation.name], x)


def _in_float32(scope: Scope, operation: Operation, x: Value) -> Value:
    return scope.cast(elementwise(scope, operation.name.capitalize(), scope.cast(x, np.float32)), x.dtype)


def _arithmetic(scope: Scope, operation: Operation, *operands: Value) -> Value:
    operands = tuple(scope.cast(operand, operation.dtype) for operand in operands)
    if len(operands) == 2 and not isinstance(operands[0].source, str):
        operands = operands[::-1]  # Runtimes look for the constant in second place.
    return wrapped(scope, elementwise(scope, _ARITHMETIC[operation.name], *operands))


def _subtract(scope: Scope, operation: Operation, x: Value, y: Value) -> Value:
    if y.is_float and isinstance(y.source, np.ndarray):
        # onnxruntime merges an addition into the convolution before it, but no subtraction.
        return elementwise(scope, "Add", x, Value(np.asarray(-y.source), y.shape, y.dtype, y.compact_shape))
    return wrapped(scope, elementwise(scope, "Sub", x, y))


def _divide(scope: Scope, operation: Operation, x: Value, y: Value) -> Value:
    if x.is_float or (isinstance(y.source, np.ndarray) and (y.source > 0).all()):
        return elementwise(scope, "Div", x, y)
    # A runtime may crash where JAX has an answer: for a division by 0, and for the least integer divided by -1.
    divisor = scope.apply(lambda y: jnp.where((y == 0) | (y == ~jnp.zeros_like(y)) & (y < 0), 1, y), y)
    quotient = elementwise(scope, "Div", x, divisor)
    return scope.apply(_with_special_quotients, quotient, y, divisor)


def _with_special_quotients(quotient: Any, y: Any, divisor: Any) -> Any:
    return jnp.where(y == 0, ~jnp.zeros_like(quotient), jnp.where(y == divisor, quotient, -quotient))


def _remainder(scope: Scope, operation: Operation, x: Value, y: Value) -> Value:
    if x.is_float:
        return elementwise(scope, "Mod", x, y, fmod=1)
    return scope.apply(lambda x, y: x - lax.div(x, y) * y, x, y)


def _extreme(scope: Scope, operation: Operation, x: Value, y: Value) -> Value:
    is_max = operation.name == "max"
    if x.dtype == bool:
        return elementwise(scope, "Or" if is_max else "And", x, y)
    if is_max and x.is_float and y.number == 0 and x.shape == operation.shape:
        return elementwise(scope, "Relu", x)
    if working_dtype(x.dtype) == np.int64:  # Some of onnxruntime's kernels go wrong beyond 32 bits.
        return scope.apply(lambda x, y: jnp.where(x > y if is_max else x < y, x, y), x, y)
    return elementwise(scope, operation.name.capitalize(), x, y)


def _compare(scope: Scope, operation: Operation, x: Value, y: Value) -> Value:
    if x.dtype == bool:
        x, y = scope.cast(x, np.int32), scope.cast(y, np.int32)
    return elementwise(scope, _COMPARISONS[operation.name], x, y, dtype=bool)


def _logic(scope: Scope, operation: Operation, *operands: Value) -> Value:
    prefix = "" if operation.dtype == bool else "Bitwise"
    return wrapped(scope, elementwise(scope, prefix + operation.name.capitalize(), *operands))


def _shift(scope: Scope, operation: Operation, x: Value, count: Value) -> Value:
    """Shift in 64 bits, since ONNX shifts only unsigned integers, and leaves long shifts undefined."""
    bits = jnp.iinfo(x.dtype).bits
    if bits > 32:
        raise NotCovered("on 64-bit integers")

    def wide(value: Value) -> Value:
        return elementwise(scope, "Cast", value, dtype=np.int64, to=scope.graph.element_type(np.uint64))

    count = scope.apply(lambda count: jnp.where((count < 0) | (count > bits), bits, count), count)
    pattern = elementwise(scope, "BitwiseAnd", scope.cast(x, np.int64), np.int64(2**bits - 1))
    if operation.name == "shift_right_arithmetic":
        sign_bit = np.int64(2 ** (bits - 1))
        pattern = elementwise(scope, "Sub", elementwise(scope, "BitwiseXor", pattern, sign_bit), sign_bit)
    direction = "LEFT" if operation.name == "shift_left" else "RIGHT"
    shifted = elementwise(scope, "BitShift", wide(pattern), wide(count), direction=direction)
    to = scope.graph.element_type(working_dtype(x.dtype))
    return wrapped(scope, elementwise(scope, "Cast", shifted, dtype=x.dtype, to=to))


def _select(scope: Scope, operation: Operation, which: Value, *cases: Value) -> Value:
    if which.dtype != bool:
        result = cases[0]
        for index, case in enumerate(cases[1:], 1):
            result = scope.apply(
                lambda which, new, old, at=index: jnp.where(which >= at, new, old), which, case, result
            )
        return result
    if which.number is not None:
        return cases[which.number]
    if operation.dtype == bool:
        return scope.apply(lambda which, if_false, if_true: which & if_true | ~which & if_false, which, *cases)
    return elementwise(scope, "Where", which, cases[1], cases[0])


def _convert(scope: Scope, operation: Operation, x: Value) -> Value:
    dtype = operation.dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise NotCovered(f"to make complex numbers for {' and '.join(sorted(operation.uses[0]))}")
    if not jnp.issubdtype(dtype, jnp.integer) or np.can_cast(x.dtype, dtype):
        return scope.cast(x, dtype)
    if not x.is_float:
        return wrapped(scope, scope.cast(x, dtype))
    # JAX takes the nearest integer that the type has, and 0 for NaN, where ONNX leaves the result undefined.
    x = scope.cast(x, np.float64)
    limits = jnp.iinfo(dtype)
    highest = min(float(limits.max), np.nextafter(2.0**63, 0))
    clipped = elementwise(scope, "Clip", x, x.scalar(limits.min), x.scalar(highest))
    is_nan = elementwise(scope, "IsNaN", x, dtype=bool)
    return scope.cast(elementwise(scope, "Where", is_nan, x.scalar(0), clipped), dtype)


def _round(scope: Scope, operation: Operation, x: Value) -> Value:
    if operation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return elementwise(scope, "Round", x)
    return scope.apply(lambda x: jnp.where(abs(x - jnp.round(x)) == 0.5, x + jnp.sign(x) / 2, jnp.round(x)), x)


def _reduce_precision(scope: Scope, operation: Operation, x: Value) -> Value:
    """Pass on a value that is rounded to its own type, which is how JAX keeps the compiler from adding digits."""
    own = jnp.finfo(x.dtype)
    if operation.params["exponent_bits"] < own.nexp or operation.params["mantissa_bits"] < own.nmant:
        raise NotCovered("to fewer bits than the type has")
    return x


def _integer_power(scope: Scope, operation: Operation, x: Value) -> Value:
    exponent = operation.params["y"]

    def power(x: Any) -> Any:
        squares = [x]
        while 2 ** len(squares) <= abs(exponent):
            squares.append(squares[-1] * squares[-1])
        factors = [square for bit, square in enumerate(squares) if abs(exponent) >> bit & 1]
        product = functools.reduce(lax.mul, factors or [jnp.ones_like(x)])
        return 1 / product if exponent < 0 else product

    return scope.apply(power, x)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_DIRECT, _direct),
    **dict.fromkeys(_FLOAT32_ONLY, _in_float32),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("and", "or", "xor", "not"), _logic),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), _shift),
    "sub": _subtract,
    "div": _divide,
    "rem": _remainder,
    "select_n": _select,
    "convert_element_type": _convert,
    "round": _round,
    "reduce_precision": _reduce_precision,
    "integer_pow": _integer_power,
    "pow": lambda scope, operation, x, y: elementwise(scope, "Pow", x, scope.cast(y, x.dtype)),
    "rsqrt": lambda scope, operation, x: elementwise(scope, "Reciprocal", elementwise(scope, "Sqrt", x)),
    "ne": written_as(lambda x, y: ~(x == y)),
    "square": written_as(lambda x: x * x),
    "one_minus_square": written_as(lambda x: (1 - x) * (1 + x)),
    "is_finite": written_as(lambda x: abs(x) < np.inf),
    "clamp": written_as(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
}
