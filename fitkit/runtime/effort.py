"""How hard XLA works on a program for the CPU. It is chosen from shapes and versions alone, so that results repeat."""

import math
import os
from typing import Any, TypeAlias

from jax.extend import core

from fitkit import compat
from fitkit.tracing.jaxpr import equations, shape_of

CompilerOptions: TypeAlias = dict[str, Any]  # XLA takes integers too, though JAX's types do not say so.

# Level 1 compiles up to a fifth sooner than XLA's default, level 3. It runs as fast, but for depthwise convolutions.
_LIGHTLY_OPTIMIZED: CompilerOptions = {"xla_backend_optimization_level": 1}
# This compiles 1.6 to 6 times as fast, and runs about a third as fast.
_UNOPTIMIZED: CompilerOptions = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if compat.HAS_CPU_FUSION_EMITTERS_OPTION:
    _UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False

# Optimizing costs time for each operation, and saves time for each value. Below this size, it takes dozens of runs
# to earn that cost back.
_MOST_VALUES_PER_OPERATION = 100_000


def effort_options(jaxpr: core.Jaxpr, *, runs_rarely: bool) -> CompilerOptions:
    """Return XLA's options for a program. It gets XLA's defaults if its arrays are large.

    An option that the user has set in XLA_FLAGS is left out, since it would override that choice.
    """
    if not _has_small_arrays(jaxpr):
        return {}
    if not runs_rarely and _has_grouped_convolution(jaxpr):
        return {}
    options = _UNOPTIMIZED if runs_rarely else _LIGHTLY_OPTIMIZED
    users_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}" not in users_flags}


def _has_grouped_convolution(jaxpr: core.Jaxpr) -> bool:
    return any(equation.params.get("feature_group_count", 1) > 1 for equation in equations(jaxpr))


def _has_small_arrays(jaxpr: core.Jaxpr) -> bool:
    operations = sum(1 for _ in equations(jaxpr))
    return _values_computed(jaxpr) <= _MOST_VALUES_PER_OPERATION * operations


def _values_computed(jaxpr: core.Jaxpr) -> int:
    """Return the total size of all operations' results. The body of a `scan` counts once for each of its turns."""
    total = 0
    for equation in jaxpr.eqns:
        if nested := list(compat.jaxprs_in_params(equation.params)):
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * sum(map(_values_computed, nested))
        else:
            total += sum(math.prod(shape_of(result)) for result in equation.outvars)
    return total
