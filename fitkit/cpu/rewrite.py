"""Applying the rules to a trace, at any depth. The trace is already differentiated, so values are all that count."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from fitkit.cpu.convolution import applies, convolution
from fitkit.cpu.pooling import max_pool, max_pool_gradient
from fitkit.jaxprs import equations, has_convolution, shape_of

_RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": convolution,
    "reduce_window_max": max_pool,
    "select_and_scatter_add": max_pool_gradient,
}
_CONTAINERS = {
    "jit",
    "scan",
    "while",
    "cond",
    "remat2",
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
}


# For rewritten programs only. The first leaves convolutions to Eigen, where kernel gradients are up to four
# times faster than in YNNPACK. The second shrinks the scratch memory, which each call has to fault in anew.
COMPILER_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def has_work(jaxpr: core.Jaxpr) -> bool:
    return any(equation.primitive.name in _RULES for equation in equations(jaxpr))


def covers_all_convolutions(jaxpr: core.Jaxpr) -> bool:
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if name == "conv_general_dilated" and not applies(equation.invars[0].aval, equation.params.get("out_sharding")):
            return False
        if name not in _CONTAINERS and any(map(has_convolution, core.jaxprs_in_params(equation.params))):
            return False
    return True


def rewrite(traced: Any) -> Any:
    """Return an equivalent of an open or closed jaxpr."""
    jaxpr = getattr(traced, "jaxpr", traced)
    if not has_work(jaxpr):
        return traced
    rewritten = jax.make_jaxpr(lambda *inputs: evaluate(traced, inputs))(*(v.aval for v in jaxpr.invars))
    return rewritten if isinstance(traced, core.ClosedJaxpr) else rewritten.jaxpr


def evaluate(traced: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr, inside a trace, with the rules in place of its slow operations."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            values.update(zip(equation.outvars, _apply(equation, [*map(read, equation.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _RULES and all(0 not in shape_of(var) for var in (*equation.invars, *equation.outvars)):
        expected: Any = equation.outvars[0].aval
        extra = {"result_type": expected} if primitive.name == "conv_general_dilated" else {}
        # A parameter that a later JAX adds is a TypeError here, and so is never ignored.
        result = _RULES[primitive.name](*map(jax.numpy.asarray, operands), **params, **extra)
        if result is not None:
            if (result.shape, result.dtype) != (expected.shape, expected.dtype):
                raise TypeError(f"the rule for {primitive.name} gave {jax.typeof(result)}, not {expected}")
            return [result]
    if primitive.name in _CONTAINERS:
        params = {name: _rewrite_within(value) for name, value in params.items()}
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def _rewrite_within(parameter: Any) -> Any:
    if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
        return rewrite(parameter)
    return tuple(map(_rewrite_within, parameter)) if type(parameter) is tuple else parameter
