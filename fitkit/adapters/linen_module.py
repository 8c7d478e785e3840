"""A Flax Linen module together with its variables, as an NNX module."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, linen, nnx, traverse_util

from fitkit.adapters.base import Leaf, Path
from fitkit.adapters.calling import mode_flags
from fitkit.base.trees import PyTree

_VARIABLE_TYPES: dict[str, type] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "cache": nnx.Cache,
    "perturbations": nnx.Perturbation,
}


class LinenModule(nnx.Module):
    """What `model.module` is for a Linen module. It can be called as that module's `apply` can, without variables.

    Each collection is an attribute, so a weight's path reads like "params.Dense_0.kernel". The methods of the Linen
    module are methods of this one.

    Attributes:
        linen: The user's module.
        training: The mode. Only in training does a call change the variables.
        collections: The names of the collections, or None while there are no variables.
        rngs: The source of every random stream that the module asks for.
        pinned: The paths of the BatchNorms that use their running statistics even in training.
        measures_statistics: Whether a call sets each BatchNorm's statistics to those of its batch alone.
        momenta: The path and the momentum of each BatchNorm that has been called in training.
    """

    def __init__(self, module: linen.Module, variables: Mapping[str, PyTree] | None = None) -> None:
        self.linen = nnx.static(module)
        self.training = False
        self.collections: tuple[str, ...] | None = None
        self.rngs = nnx.Rngs(0)
        self.pinned: frozenset[Path] = frozenset()
        self.measures_statistics = False
        self.momenta: tuple[tuple[Path, float], ...] = ()
        if variables is not None:
            self.set_variables(variables)

    def get_variables(self) -> dict[str, PyTree]:
        """Return the variables, as the Linen module's `apply` takes them."""
        if self.collections is None:
            raise ValueError(
                "The Linen module has no variables yet: they are made from the data. Fit or predict first."
            )
        return {
            name: jax.tree.map(lambda variable: variable[...], getattr(self, name), is_leaf=is_variable)
            for name in self.collections
        }

    def set_variables(self, variables: Mapping[str, PyTree]) -> None:
        """Replace the variables with what the Linen module's `init` returned."""
        if not isinstance(variables, Mapping) or "params" not in variables:
            found = f"the keys {list(variables)}" if isinstance(variables, Mapping) else f"a {type(variables).__name__}"
            raise TypeError(f'variables has {found}, but it must be what init returns: {{"params": ..., ...}}.')
        set_collections(self, _as_plain_dicts(variables))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._apply("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module_type = type(vars(self).get("linen"))  # It is not there yet while NNX rebuilds this object.
        is_users_own = not name.startswith("_") and not hasattr(linen.Module, name)
        if not is_users_own or not inspect.isfunction(getattr(module_type, name, None)):
            raise AttributeError(f"{module_type.__name__} has no method {name!r}.")
        return functools.partial(self._apply, name)

    def _apply(self, method: str, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Call a method of the Linen module in the current mode. The first call makes any missing variables."""
        module, flags = self._in_current_mode(method, len(args))
        kwargs = flags | kwargs
        rngs = {"params": self.rngs()}  # Linen falls back on this stream for any other.
        if self.collections is None:
            outputs, variables = module.init_with_output(rngs, *args, method=method, **kwargs)
            set_collections(self, _as_plain_dicts(variables))
            return outputs

        mutable = [name for name in self.collections if name != "params"]
        with linen.intercept_methods(self._intercept):
            outputs, changed = module.apply(
                self.get_variables(), *args, method=method, rngs=rngs, mutable=mutable, **kwargs
            )
        if self.training:
            for name in mutable:
                jax.tree.map(_assign, getattr(self, name), core.unfreeze(changed[name]), is_leaf=is_variable)
        return outputs

    def _in_current_mode(self, method: str, positional_count: int) -> tuple[linen.Module, dict[str, bool]]:
        """Return a copy of the Linen module with its mode fields set, and the mode flags to pass to `method`."""
        parameters = list(inspect.signature(getattr(type(self.linen), method)).parameters)
        keywords = parameters[1 + positional_count :]
        fields = {field.name for field in dataclasses.fields(self.linen)}
        flags = mode_flags(self.training)
        arguments = {name: value for name, value in flags.items() if name in keywords}
        # Linen refuses a flag that is given both as a field and as an argument.
        attributes: dict[str, Any] = {name: None if name in arguments else flags[name] for name in fields & set(flags)}
        return self.linen.clone(**attributes), arguments

    def _intercept(
        self,
        method: Callable[..., PyTree],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        context: linen.module.InterceptorContext,
    ) -> PyTree:
        """Record and adjust each BatchNorm as it is called, since it does not exist before or afterwards."""
        layer = context.module
        if self.training and isinstance(layer, linen.BatchNorm) and context.method_name == "__call__":
            path = ("batch_stats", *layer.path)
            self.momenta += ((path, layer.momentum),)
            if self.measures_statistics:
                object.__setattr__(layer, "momentum", 0.0)
            if path in self.pinned:
                object.__setattr__(layer, "use_running_average", None)
                args = args[:1]
                kwargs = {**kwargs, "use_running_average": True}
        return method(*args, **kwargs)


def set_collections(wrapper: LinenModule, variables: Mapping[str, PyTree]) -> None:
    """Give the wrapper these collections, unchecked, but for those that hold sown values."""
    kept = {name: tree for name, tree in variables.items() if name in _VARIABLE_TYPES or not _is_sown(tree)}
    wrapper.collections = tuple(kept)
    for name, tree in kept.items():
        variable_type = _VARIABLE_TYPES.get(name, nnx.Variable)
        arrays = jax.tree.map(jnp.asarray, tree)
        setattr(wrapper, name, nnx.data(jax.tree.map(variable_type, arrays)))


def is_variable(node: object) -> bool:
    """Return whether a node of a collection is an NNX Variable. This serves as the `is_leaf` of a tree map."""
    return isinstance(node, nnx.Variable)


def _is_sown(collection: PyTree) -> bool:
    return any(isinstance(leaf, tuple) for leaf in traverse_util.flatten_dict(collection).values())


def _as_plain_dicts(variables: Mapping[str, PyTree]) -> dict[str, PyTree]:
    return core.unfreeze(linen.meta.unbox(variables))


def _assign(variable: nnx.Variable[Leaf], value: Leaf) -> None:
    variable.set_value(value)
