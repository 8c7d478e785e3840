"""Applying the rules to a trace, at any depth. The trace is already differentiated, so values are all that count."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from jax.extend import core

from fitkit import compat
from fitkit.tracing.cpu.convolution import applies, convolution
from fitkit.tracing.cpu.pooling import max_pool, max_pool_gradient
from fitkit.tracing.jaxpr import equations, has_convolution, shape_of
from fitkit.tracing.rewriting import CONTAINERS, Rewriter

_RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": convolution,
    "reduce_window_max": max_pool,
    "select_and_scatter_add": max_pool_gradient,
}

# For rewritten programs only. The first leaves convolutions to Eigen, where kernel gradients are up to four
# times faster than in YNNPACK. The second shrinks the scratch memory, which each call has to fault in anew.
COMPILER_OPTIONS: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}
if compat.HAS_CPU_SCHEDULER_OPTION:
    COMPILER_OPTIONS["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"


def covers_all_convolutions(jaxpr: core.Jaxpr) -> bool:
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if name == "conv_general_dilated" and not applies(equation.invars[0].aval, equation.params.get("out_sharding")):
            return False
        if name not in CONTAINERS and any(map(has_convolution, compat.jaxprs_in_params(equation.params))):
            return False
    return True


def _apply(equation: core.JaxprEqn, operands: list[Any], is_sharded: bool) -> Any:
    if any(0 in shape_of(var) for var in (*equation.invars, *equation.outvars)):
        return None
    name, expected = equation.primitive.name, cast(Any, equation.outvars[0].aval)
    extra = {"result_type": expected, "is_sharded": is_sharded} if name == "conv_general_dilated" else {}
    # A parameter that a later JAX adds is a TypeError here, and so is never ignored.
    result = _RULES[name](*map(jax.numpy.asarray, operands), **equation.params, **extra)
    if result is not None and (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise TypeError(f"the rule for {name} gave {jax.typeof(result)}, not {expected}")
    return result


def rewriter(*, is_sharded: bool = False) -> Rewriter:
    return Rewriter(_RULES, functools.partial(_apply, is_sharded=is_sharded))
