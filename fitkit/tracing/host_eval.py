"""Evaluating a scalar JAX function of the step, such as a learning rate schedule, with NumPy.

Calling an Optax schedule eagerly would compile each of its operations, for every new number of steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from fitkit.tracing.jaxpr import Atom, equations, shape_of
from fitkit.tracing.strictness import lenient

# A function of one step's number, which may be traced. It returns a number or an array.
StepFunction: TypeAlias = Callable[[Any], Any]
# A function from an array of steps to the values at those steps.
VectorizedFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]

# A function that NumPy cannot evaluate is compiled once, for this many steps at a time.
_STEPS_PER_BLOCK = 1024


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide as XLA does, which rounds a quotient of integers towards zero."""
    if np.result_type(a).kind in "iu":
        return (a - np.fmod(a, b)) // b
    return a / b


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.choose(np.asarray(which, np.intp), cases)


NUMPY_BY_PRIMITIVE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.pow,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "cos": np.cos,
    "sin": np.sin,
    "tanh": np.tanh,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": _select,
    "is_finite": np.isfinite,
    "copy": np.asarray,
    "reduce_sum": np.asarray,  # Only scalars are evaluated.
    "convert_element_type": np.asarray,  # Every value is cast to its variable's type when it is read.
}


def vectorize(function: StepFunction) -> VectorizedFunction:
    """Return a function that gives the value of `function` at each of an array of steps.

    It uses NumPy if it can, compiled code if it must, and a Python loop if `function` cannot be traced. A traced step
    is an int32, whose arithmetic is not Python's: it wraps around, has no negative powers, and True + True is True.
    Where that changes a value, the function is called with the Python number.

    >>> vectorize(lambda step: 1 / (1 + step))(np.array([0, 1, 3])).tolist()
    [1.0, 0.5, 0.25]
    """
    with lenient():  # Optax's own schedules mix the step's type with floats.
        evaluate = _vectorize(function)
    return lenient()(evaluate)


def evaluate_in_numpy(function: StepFunction, steps: np.ndarray) -> np.ndarray | None:
    """Return a JAX function's value at each step, or None if that would take compiling."""
    with lenient():
        traced = jax.make_jaxpr(function)(np.int32(0))
        if not all(map(_is_supported, equations(traced.jaxpr))):
            return None
        return _in_numpy(traced, np.dtype(np.int32))(steps)


def _vectorize(function: StepFunction) -> VectorizedFunction:
    traced = _trace(function, np.int32(0))
    if traced is None:
        return _in_python(function)
    evaluate = _vectorize_trace(function, traced)
    if len(traced.out_avals) != 1 or shape_of(traced.jaxpr.outvars[0]):
        return evaluate
    may_wrap_around = any(map(_may_wrap_around, equations(traced.jaxpr)))
    # A wrap-around may begin as a small error. Without one, float32's own drift, as in 0.999**step, is no mistake.
    tolerance = 1e-5 if may_wrap_around else 1e-2
    if _is_plain_python(function):
        return _checked(function, evaluate, _in_python(_nan_on_error(function)), tolerance)
    if may_wrap_around and (in_floats := _trace(function, np.float32(0))):
        return _checked(function, evaluate, _vectorize_trace(function, in_floats), tolerance)
    return evaluate


def _trace(function: StepFunction, step: np.generic) -> core.ClosedJaxpr | None:
    """Return the function's trace, or None if it branches or indexes in Python, or has whole numbers beyond int32."""
    try:
        # JAX caches traces by function. A new lambda makes it see what the function's closure holds now.
        return jax.make_jaxpr(lambda step: function(step))(step)
    except (TypeError, ValueError, IndexError, OverflowError):
        return None


def _vectorize_trace(function: StepFunction, traced: core.ClosedJaxpr) -> VectorizedFunction:
    step_type = traced.in_avals[0].dtype
    if len(traced.out_avals) == 1 and all(_is_supported(equation) for equation in equations(traced.jaxpr)):
        return _in_numpy(traced, step_type)
    return _in_compiled_blocks(function, step_type)


def _is_plain_python(function: StepFunction) -> bool:
    """Return whether the function uses no JAX for a Python number, so that calling it for each step is cheap."""
    try:
        return not jax.make_jaxpr(lambda: function(1))().jaxpr.eqns
    except Exception:  # It needs an array, as `step.astype(float)` does.
        return False


def _may_wrap_around(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name not in ("mul", "integer_pow", "square", "shift_left"):
        return False
    result: Atom = equation.outvars[0]
    return np.issubdtype(result.aval.dtype, np.integer)


def _nan_on_error(function: StepFunction) -> Callable[[int], float]:
    def call(step: int) -> float:
        try:
            return float(function(step))
        except (ArithmeticError, TypeError):  # Python refuses 0 ** -0.5, and makes the root of -1 complex.
            return math.nan

    return call


def _checked(
    function: StepFunction, evaluate: VectorizedFunction, reference: VectorizedFunction, tolerance: float
) -> VectorizedFunction:
    """Return `evaluate`, with a direct call's value at each step where it differs from `reference` by this share."""
    call = _nan_on_error(function)
    rounding_near_zero = 1e-6 * np.nan_to_num(abs(reference(np.array([1]))[0]), posinf=0)

    def evaluate_and_check(steps: np.ndarray) -> np.ndarray:
        values = np.array(evaluate(steps))
        expected = reference(steps)
        differs = ~np.isclose(values, expected, rtol=tolerance, atol=rounding_near_zero) & ~np.isnan(expected)
        for index in np.flatnonzero(differs):
            direct = call(int(steps[index]))
            values[index] = expected[index] if math.isnan(direct) else direct
        return values

    return evaluate_and_check


def _in_python(function: StepFunction) -> VectorizedFunction:
    def evaluate(steps: np.ndarray) -> np.ndarray:
        return np.array([function(step) for step in steps.tolist()], float)

    return evaluate


def _in_numpy(traced: core.ClosedJaxpr, step_type: np.dtype) -> VectorizedFunction:
    value_shape = shape_of(traced.jaxpr.outvars[0])

    def evaluate(steps: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # Both sides of a `where` are computed, and one may divide by zero.
            (values,) = _evaluate_jaxpr(traced, [steps.astype(step_type)])
        return np.broadcast_to(np.asarray(values, float), (len(steps), *value_shape))

    return evaluate


def _in_compiled_blocks(function: StepFunction, step_type: np.dtype) -> VectorizedFunction:
    compiled = jax.jit(jax.vmap(function))

    def evaluate(steps: np.ndarray) -> np.ndarray:
        padding = -len(steps) % _STEPS_PER_BLOCK
        blocks = np.pad(steps.astype(step_type), (0, padding), mode="edge").reshape(-1, _STEPS_PER_BLOCK)
        values = np.concatenate([np.asarray(compiled(block), float) for block in blocks])
        return values[: len(steps)]

    return evaluate


def _is_supported(equation: core.JaxprEqn) -> bool:
    """Return whether NumPy can evaluate an equation. It must be on scalars, so that an axis of steps broadcasts."""
    name = equation.primitive.name
    is_scalar = all(getattr(var.aval, "shape", None) == () for var in (*equation.invars, *equation.outvars))
    return is_scalar and (name in NUMPY_BY_PRIMITIVE or name in ("jit", "integer_pow"))


def _evaluate_jaxpr(traced: core.ClosedJaxpr, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Atom) -> np.ndarray:
        value = var.val if isinstance(var, core.Literal) else values[var]
        return np.asarray(value, var.aval.dtype)

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [read(var) for var in equation.invars]
        if name == "jit":
            results = _evaluate_jaxpr(equation.params["jaxpr"], operands)
        elif name == "integer_pow":
            results = [operands[0] ** equation.params["y"]]
        else:
            results = [NUMPY_BY_PRIMITIVE[name](*operands)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
