"""Applying the CPU rules to a jaxpr, at any depth.

The jaxpr has been differentiated already, so a rule only has to give the same values, and needs no derivative.
A rule must not make a constant array, since the jaxpr of a `jax.checkpoint` has no place for one.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from fitkit import compat
from fitkit.tracing.cpu import attention
from fitkit.tracing.cpu.casts import cast
from fitkit.tracing.cpu.channel_sums import channel_sums
from fitkit.tracing.cpu.convolution import can_rewrite_convolution, convolution
from fitkit.tracing.cpu.pooling import max_pool, max_pool_gradient
from fitkit.tracing.jaxpr import ArrayType, equations, has_convolution, shape_of
from fitkit.tracing.rewriting import CONTAINERS, Rewriter

_CONVOLUTION = "conv_general_dilated"
_RULES: dict[str, Callable[..., jax.Array | None]] = {
    _CONVOLUTION: convolution,
    "reduce_window_max": max_pool,
    "select_and_scatter_add": max_pool_gradient,
}
# These rules pay off only beside the others, and on one device.
_COMPANIONS: dict[str, Callable[..., jax.Array | None]] = {"reduce_sum": channel_sums, "convert_element_type": cast}

# XLA's options for rewritten programs. Other programs are compiled with its defaults.
COMPILER_OPTIONS: dict[str, str | bool] = {
    # This leaves convolutions to Eigen, where kernel gradients are up to four times faster than in YNNPACK.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}
if compat.FUSES_ACROSS_BARRIERS:
    # The first pass removes the rules' barriers too early. The second cannot compile a loop that still has one.
    COMPILER_OPTIONS["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
if compat.HAS_CPU_SCHEDULER_OPTION:
    # This shrinks the scratch memory, whose pages each call has to fault in anew.
    COMPILER_OPTIONS["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"


def rewriter(*, is_sharded: bool = False) -> Rewriter:
    """Return a rewriter that applies the CPU rules. `is_sharded` says whether the program runs on several devices."""
    return Rewriter(_RULES, functools.partial(_apply_rule, is_sharded=is_sharded), () if is_sharded else _COMPANIONS)


def with_attention(usual: Rewriter) -> Rewriter:
    """Return a rewriter that also applies the rules for attention, to what `usual` leaves as it is."""

    def rule(equation: core.JaxprEqn, operands: list[jax.Array]) -> jax.Array | None:
        name = equation.primitive.name
        result = usual.rule(equation, operands) if name in usual.names or name in usual.companions else None
        return attention.apply_rule(equation, operands) if result is None else result

    return Rewriter({*usual.names, *attention.RULES}, rule, usual.companions)


def covers_all_convolutions(jaxpr: core.Jaxpr) -> bool:
    """Return whether the rewriter would replace every convolution in a jaxpr."""
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if name == _CONVOLUTION:
            if not can_rewrite_convolution(equation.invars[0].aval, equation.params.get("out_sharding")):
                return False
        elif name not in CONTAINERS:
            unreachable = compat.jaxprs_in_params(equation.params)
            if any(has_convolution(inner) for inner in unreachable):
                return False
    return True


def _apply_rule(equation: core.JaxprEqn, operands: list[jax.Array], is_sharded: bool) -> jax.Array | None:
    has_empty_array = any(0 in shape_of(var) for var in (*equation.invars, *equation.outvars))
    if has_empty_array:
        return None
    name = equation.primitive.name
    expected: ArrayType = equation.outvars[0].aval
    params = dict(equation.params)
    if name == _CONVOLUTION:
        params.update(result_type=expected, is_sharded=is_sharded)

    # A rule names every parameter. One that a later JAX adds is a TypeError here, and so is never ignored.
    arrays = [jnp.asarray(operand) for operand in operands]
    result = (_RULES | _COMPANIONS)[name](*arrays, **params)
    if result is not None and (result.shape != expected.shape or result.dtype != expected.dtype):
        raise TypeError(f"the rule for {name} gave {jax.typeof(result)}, not {expected}")
    return result
