"""The model libraries that fitkit can train, each behind the interface in `base`. Only this package imports Flax."""

from collections.abc import Mapping

from fitkit.adapters.base import ForwardFunction, ModelAdapter, Module
from fitkit.adapters.linen import LinenAdapter
from fitkit.adapters.nnx import NnxAdapter
from fitkit.base.trees import PyTree


def adapter_for(
    module: Module,
    variables: Mapping[str, PyTree] | None = None,
    forward: ForwardFunction | None = None,
    *,
    needs_call: bool = True,
) -> ModelAdapter:
    """Return the adapter for the library that `module` was built with.

    The first three arguments are those of `fk.compile`. A module that only an objective uses needs no `__call__`.
    """
    if forward is not None and not callable(forward):
        raise TypeError(f"forward is {forward!r}, but it must be a function of (module, x, train).")
    if LinenAdapter.accepts(module):
        return LinenAdapter(module, variables, forward)
    if NnxAdapter.accepts(module) and (callable(module) or forward is not None or not needs_call):
        return NnxAdapter(module, variables, forward)
    found = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
    raise TypeError(
        f"compile needs an instance of flax.nnx.Module or flax.linen.Module that has __call__, but got {found}. "
        "Build one first, as in nnx.Linear(4, 3, rngs=nnx.Rngs(0))."
    )
