"""Computing, at the time of export, the equations that do not depend on the input."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fitkit import compat
from fitkit.shipping.onnx.values import Value, is_static
from fitkit.tracing.host_eval import NUMPY_BY_PRIMITIVE
from fitkit.tracing.jaxpr import shape_of

# A larger result is left for the runtime to compute when it loads the file. So a weight that is used in two
# arrangements is stored once, and a mask or a table that a formula gives is not stored at all.
MOST_FOLDED = 4096

# These have rules that handle constants, or that need to see the operation.
_NEVER_FOLDED = ("broadcast_in_dim", "reshape", "squeeze", "dim_as_value", "platform_index", "stop_gradient")

# JAX would compile a program for each of these, and they are most of what there is to fold.
_ARITHMETIC = ("add", "sub", "mul", "neg", "max", "min", "sqrt", "rsqrt")
_COMPARISONS_AND_LOGIC = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or")
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: NUMPY_BY_PRIMITIVE[name] for name in (*_ARITHMETIC, *_COMPARISONS_AND_LOGIC)},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}


def folded(equation: core.JaxprEqn, operands: list[Value | None], has_rule: bool) -> list[Value] | None:
    """Return the results of an equation as constants, or None if it is to be translated."""
    name = equation.primitive.name
    arrays: list[Any] = [None if operand is None else operand.array for operand in operands]
    shapes = [shape_of(var) for var in equation.outvars]
    if name in _NEVER_FOLDED or any(array is None for array in arrays) or not all(map(is_static, shapes)):
        return None
    if equation.effects or "callback" in name or not is_static(jax.tree.leaves(list(equation.params.values()))):
        return None
    if has_rule and (max(map(math.prod, shapes)) > MOST_FOLDED or any(compat.jaxprs_in_params(equation.params))):
        return None
    types: list[Any] = [var.aval for var in equation.outvars]
    with np.errstate(all="ignore"):
        results = _computed(equation, arrays)
        return [
            Value.constant(np.asarray(result).astype(like.dtype)) for result, like in zip(results, types, strict=True)
        ]


def _computed(equation: core.JaxprEqn, arrays: list[np.ndarray]) -> list[Any]:
    name = equation.primitive.name
    params = equation.params
    if name in _IN_NUMPY:
        return [_IN_NUMPY[name](*arrays)]
    if name == "convert_element_type" and (arrays[0].dtype.kind in "biu" or params["new_dtype"].kind == "f"):
        return arrays
    if name == "iota":
        return [np.indices(params["shape"])[params["dimension"]]]
    if name == "concatenate":
        return [np.concatenate(arrays, params["dimension"])]
    with jax.debug_nans(False), jax.debug_infs(False):
        result = compat.bind(equation.primitive, arrays, params)
    return result if equation.primitive.multiple_results else [result]
