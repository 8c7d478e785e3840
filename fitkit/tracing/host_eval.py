"""Evaluating a scalar JAX function of the step with NumPy.

Calling an Optax schedule eagerly would compile each of its operations, for every new length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fitkit.tracing.jaxpr import equations


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if np.result_type(a).kind in "iu" else a / b


_SAME_NAME = "add abs sign floor ceil cos sin tanh exp expm1 log log1p sqrt square pow"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "convert_element_type": np.asarray},
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, np.intp), cases),
}


def vectorize(function: Callable[[Any], Any]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that gives `function`'s value at each of an array of steps."""
    try:
        traced = jax.make_jaxpr(lambda step: function(step))(np.int32(0))
    except (TypeError, IndexError):  # It branches or indexes in Python, so it needs real numbers.
        return lambda steps: np.array([function(step) for step in steps.tolist()], float)
    if len(traced.out_avals) == 1 and all(map(_is_supported, equations(traced.jaxpr))):

        def in_numpy(steps: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                rates = _evaluate(traced, [steps.astype(np.int32)])[0]
            return np.broadcast_to(np.asarray(rates, float), (len(steps), *traced.out_avals[0].shape))

        return in_numpy
    return _in_fixed_blocks(jax.jit(jax.vmap(function)))


def _in_fixed_blocks(function: Callable[[Any], Any], size: int = 1024) -> Callable[[np.ndarray], np.ndarray]:
    def evaluate(steps: np.ndarray) -> np.ndarray:
        padded = np.pad(steps.astype(np.int32), (0, -len(steps) % size), mode="edge").reshape(-1, size)
        return np.concatenate([np.asarray(function(block), float) for block in padded])[: len(steps)]

    return evaluate


def _is_supported(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    is_scalar = all(getattr(var.aval, "shape", None) == () for var in (*equation.invars, *equation.outvars))
    return is_scalar and (name in _OPERATIONS or name in ("jit", "integer_pow"))


def _evaluate(traced: core.ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(var: Any) -> np.ndarray:
        return np.asarray(var.val if isinstance(var, core.Literal) else values[var], var.aval.dtype)

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(var) for var in equation.invars]
        if name == "jit":
            results = _evaluate(equation.params["jaxpr"], inputs)
        elif name == "integer_pow":
            results = [inputs[0] ** equation.params["y"]]
        else:
            results = [_OPERATIONS[name](*inputs)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
