"""Evaluating a scalar JAX function of the step, such as a learning rate schedule, with NumPy.

Calling an Optax schedule eagerly would compile each of its operations, for every new number of steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from fitkit.tracing.jaxpr import Atom, equations, shape_of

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


_NUMPY_BY_PRIMITIVE: dict[str, Callable[..., np.ndarray]] = {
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
    "convert_element_type": np.asarray,  # Every value is cast to its variable's type when it is read.
}


def vectorize(function: StepFunction) -> VectorizedFunction:
    """Return a function that gives the value of `function` at each of an array of steps.

    It uses NumPy if it can, compiled code if it must, and a Python loop if `function` cannot be traced.

    >>> vectorize(lambda step: 1 / (1 + step))(np.array([0, 1, 3])).tolist()
    [1.0, 0.5, 0.25]
    """
    try:
        # JAX caches traces by function. A new lambda makes it see what the function's closure holds now.
        traced = jax.make_jaxpr(lambda step: function(step))(np.int32(0))
    except (TypeError, IndexError):  # It branches or indexes in Python, so it needs real numbers.
        return _in_python(function)
    if len(traced.out_avals) == 1 and all(_is_supported(equation) for equation in equations(traced.jaxpr)):
        return _in_numpy(traced)
    return _in_compiled_blocks(function)


def _in_python(function: StepFunction) -> VectorizedFunction:
    def evaluate(steps: np.ndarray) -> np.ndarray:
        return np.array([function(step) for step in steps.tolist()], float)

    return evaluate


def _in_numpy(traced: core.ClosedJaxpr) -> VectorizedFunction:
    value_shape = shape_of(traced.jaxpr.outvars[0])

    def evaluate(steps: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # Both sides of a `where` are computed, and one may divide by zero.
            (values,) = _evaluate_jaxpr(traced, [steps.astype(np.int32)])
        return np.broadcast_to(np.asarray(values, float), (len(steps), *value_shape))

    return evaluate


def _in_compiled_blocks(function: StepFunction) -> VectorizedFunction:
    compiled = jax.jit(jax.vmap(function))

    def evaluate(steps: np.ndarray) -> np.ndarray:
        padding = -len(steps) % _STEPS_PER_BLOCK
        blocks = np.pad(steps.astype(np.int32), (0, padding), mode="edge").reshape(-1, _STEPS_PER_BLOCK)
        values = np.concatenate([np.asarray(compiled(block), float) for block in blocks])
        return values[: len(steps)]

    return evaluate


def _is_supported(equation: core.JaxprEqn) -> bool:
    """Return whether NumPy can evaluate an equation. It must be on scalars, so that an axis of steps broadcasts."""
    name = equation.primitive.name
    is_scalar = all(getattr(var.aval, "shape", None) == () for var in (*equation.invars, *equation.outvars))
    return is_scalar and (name in _NUMPY_BY_PRIMITIVE or name in ("jit", "integer_pow"))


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
            results = [_NUMPY_BY_PRIMITIVE[name](*operands)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
