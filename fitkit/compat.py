"""Every difference between the supported versions of JAX and Flax, and the error for a pair that does not work.

The rest of the package asks this module, and never looks at a version itself.
"""

import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

# The same range as in pyproject.toml. docs/development.md says how it is raised.
TESTED_JAX = "jax>=0.8.1,<=0.12.1"


def _installed_version(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "(not installed)")


# Flax imports private names from JAX, so a JAX that is newer than Flax can fail with any kind of exception.
try:
    import jax
    from flax import nnx
    from jax.extend import core

    # Each of these two has moved since jax 0.8.1 and flax 0.12.1.
    as_pure = getattr(nnx, "as_pure", None) or nnx.pure
    jaxprs_in_params = getattr(core, "jaxprs_in_params", None) or jax.core.jaxprs_in_params  # type: ignore[attr-defined]

    nnx.split(nnx.Param(np.zeros(())))  # Some pairs import well and fail only here.
except Exception as error:
    raise ImportError(
        f"jax {_installed_version('jax')} and flax {_installed_version('flax')} do not work together: "
        f"{type(error).__name__}: {str(error).split(' (/')[0]}\n"
        f'To get a pair that works, run: pip install --upgrade "{TESTED_JAX}" flax'
    ) from None

# XLA refuses a compiler option that it does not know.
HAS_CPU_SCHEDULER_OPTION = jax.__version_info__ >= (0, 9, 2)

# On the CPU, older versions drop each `optimization_barrier` before they fuse operations.
FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 12)
HAS_CPU_FUSION_EMITTERS_OPTION = jax.__version_info__ < (0, 10, 3)

# The layers that overwrite the parameters of their `layer_instance` in each call. Older versions lack some.
REPARAMETRIZATIONS = tuple(getattr(nnx, name) for name in ("WeightNorm", "SpectralNorm") if hasattr(nnx, name))

# What a user writes to turn ref and hijax variables into ordinary ones.
TO_PLAIN_VARIABLES = next(
    (f"nnx.{name}(module, ref=False, hijax=False)" for name in ("with_vars", "vars_as") if hasattr(nnx, name)),
    "nnx.as_array_vars(nnx.as_pytree_vars(module))",
)

_IGNORE_SOW_DEPRECATION = ("ignore", re.compile(r"Using 'Module\.sow\(\)' outside"), DeprecationWarning, None, 0)


@contextmanager
def sowing_allowed() -> Iterator[None]:
    """Silence newer Flax's request to wrap a call that sows in `nnx.capture`, for a call that fitkit makes.

    The user could do nothing about it. `warnings.catch_warnings` is not used, since several threads may trace at once.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_SOW_DEPRECATION)
    try:
        yield
    finally:
        with suppress(ValueError):  # The model may have reset the filters.
            filters.remove(_IGNORE_SOW_DEPRECATION)


def set_mesh(mesh: jax.sharding.Mesh | None) -> AbstractContextManager[None]:
    """Make `mesh` the current mesh. None means no mesh, which older versions of JAX accept only as an empty one."""
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()) if mesh is None else mesh)


def current_mesh() -> jax.sharding.Mesh | None:
    """Return the mesh that `jax.set_mesh` has set in this thread, or None. Inside a trace JAX does not tell."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        return None
    return None if mesh.empty else mesh


def bind(primitive: core.Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
    """Apply a primitive again, with the parameters that an equation of a jaxpr has recorded."""
    bind_params: Any = primitive.get_bind_params(params)
    if isinstance(bind_params, tuple):  # Older versions of JAX pass a primitive's functions before its operands.
        functions, bind_params = bind_params
        return primitive.bind(*functions, *operands, **bind_params)
    return primitive.bind(*operands, **bind_params)


def has_sharding_annotation(variable: nnx.Variable[Any]) -> bool:
    """Return whether the user named mesh axes for this variable, as `nnx.with_partitioning` does."""
    metadata = variable.get_metadata()
    return bool(metadata.get("out_sharding") or metadata.get("sharding_names"))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's first operands are constants, and how many of the next are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def mutable_kind(variable: object) -> str | None:
    """Return "hijax" or "ref" for a leaf of an NNX state that is one of Flax's two kinds of mutable variable."""
    if not isinstance(variable, nnx.Variable):
        return "ref" if isinstance(variable, jax.Ref) else None
    metadata = variable.get_metadata()
    if metadata.get("hijax") or metadata.get("is_hijax"):
        return "hijax"
    return "ref" if metadata.get("ref") or metadata.get("has_ref") else None


def is_internal_nan_error(error: Exception) -> bool:
    """Return whether this is what a function that was compiled ahead of time raises under `jax.debug_nans`.

    Its type is private, and is no FloatingPointError.
    """
    return type(error).__name__ == "InternalFloatingPointError"


def expansion(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    """Return a function that spells out a composite operation in ordinary ones, or None for any other equation.

    Newer versions of JAX record some functions, such as `searchsorted`, as one such operation.
    """
    if equation.primitive.name != "call_hi_primitive":
        return None
    primitive: Any = equation.primitive
    return lambda *operands: primitive.to_lojax(*operands, **equation.params)
