"""A Flax Linen module, with its variables, as an NNX module."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, linen, nnx, traverse_util

from fitkit.adapters import modes, shape_errors
from fitkit.adapters.modes import mode_flags
from fitkit.adapters.nnx import NnxAdapter
from fitkit.parallel.arrays import is_key
from fitkit.parallel.codec import decode, encode
from fitkit.storage.named_arrays import Layout

_KINDS = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "cache": nnx.Cache, "perturbations": nnx.Perturbation}


class LinenModule(nnx.Module):
    """Each collection is an attribute, so a weight's path reads like "params.Dense_0.kernel"."""

    def __init__(self, module: linen.Module, variables: Any = None) -> None:
        self.linen = nnx.static(module)
        self.training = False
        self.collections: tuple[str, ...] | None = None
        self.rngs = nnx.Rngs(0)
        # For its BatchNorms, which exist only during a call: see `modes`.
        self.pinned: frozenset[tuple[str, ...]] = frozenset()
        self.forgets = False
        self.momenta: tuple[Any, ...] = ()
        if variables is not None:
            self.set_variables(variables)

    def set_variables(self, variables: Any) -> None:
        if not isinstance(variables, Mapping) or "params" not in variables:
            found = f"the keys {list(variables)}" if isinstance(variables, Mapping) else f"a {type(variables).__name__}"
            raise TypeError(f'variables has {found}, but it must be what init returns: {{"params": ..., ...}}.')
        self._hold(core.unfreeze(linen.meta.unbox(variables)))

    def _hold(self, variables: dict[str, Any]) -> None:
        def is_sown(tree: Any) -> bool:
            return any(isinstance(leaf, tuple) for leaf in traverse_util.flatten_dict(tree).values())

        self.collections = tuple(name for name, tree in variables.items() if name in _KINDS or not is_sown(tree))
        for name in self.collections:
            kind = _KINDS.get(name, nnx.Variable)
            setattr(
                self, name, nnx.data(jax.tree.map(lambda leaf, kind=kind: kind(jnp.asarray(leaf)), variables[name]))
            )

    def get_variables(self) -> dict[str, Any]:
        if self.collections is None:
            raise ValueError(
                "The Linen module has no variables yet: they are made from the data. Fit or predict first."
            )
        return {name: _map_variables(lambda held: held[...], getattr(self, name)) for name in self.collections}

    def stored_structure(self) -> dict[str, Any]:
        """Return, as JSON, what `adopt` cannot tell from the arrays and their dotted paths."""
        key_impls = {}

        def name_of(path: jax.tree_util.KeyPath, held: nnx.Variable[jax.Array]) -> str:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if is_key(held.get_value()):
                key_impls[name] = str(jax.random.key_impl(held.get_value()))
            return name

        variables = {name: getattr(self, name) for name in self.collections or ()}
        tree = jax.tree.map_with_path(name_of, variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
        structure: dict[str, Any] = {"key_impls": key_impls}
        if "params" not in tree or tree != _nest_by_dots(jax.tree.leaves(tree)):
            try:
                structure["tree"] = encode(tree, [])
            except TypeError:  # The variables hold a class of the user's.
                structure["tree"] = None
        return structure

    def adopt(self, named: Mapping[str, Any], layout: Layout | None = None) -> None:
        """Take the variables from stored arrays. Without a tree in `layout`, each dot in a name begins a dict."""
        layout = layout or {}

        def array(name: str) -> Any:
            impl = layout.get("key_impls", {}).get(name)
            return jax.random.wrap_key_data(named[name], impl=impl) if impl and not is_key(named[name]) else named[name]

        if "tree" not in layout:
            names = _nest_by_dots(name for name in named if not name.startswith("rngs."))
            self.set_variables(jax.tree.map(array, names))
        elif layout["tree"] is None:
            raise ValueError(
                "The stored variables hold objects other than dicts, lists and tuples, which only the Linen module "
                "can build. Call predict once, or pass variables to compile, and then load."
            )
        else:
            self._hold(jax.tree.map(array, decode(layout["tree"], [])))

    def initialize(self, call: Any, x: Any, seed: int) -> None:
        """`call(module, x)` calls a module as training will."""

        def init(x: Any) -> Any:
            stand_in = LinenModule(self.linen)
            stand_in.training, stand_in.rngs = True, nnx.Rngs(seed)
            call(stand_in, x)
            return stand_in.get_variables()

        self._hold(jax.jit(init)(x))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("linen")
        if (
            name.startswith("_")
            or hasattr(linen.Module, name)
            or not inspect.isfunction(getattr(type(module), name, 0))
        ):
            raise AttributeError(f"{type(module).__name__} has no method {name!r}.")
        return functools.partial(self._apply, name)

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if self.training and isinstance(layer := context.module, linen.BatchNorm) and context.method_name == "__call__":
            path = ("batch_stats", *layer.path)
            self.momenta += ((path, layer.momentum),)
            if self.forgets:
                object.__setattr__(layer, "momentum", 0.0)
            if path in self.pinned:
                object.__setattr__(layer, "use_running_average", None)
                args, kwargs = args[:1], {**kwargs, "use_running_average": True}
        return method(*args, **kwargs)

    def _apply(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        flags, fields = mode_flags(self.training), {field.name for field in dataclasses.fields(self.linen)}
        names = list(inspect.signature(getattr(type(self.linen), method)).parameters)[1 + len(args) :]
        kwargs = {name: value for name, value in flags.items() if name in names} | kwargs
        attributes: dict[str, Any] = {k: None if k in names else value for k, value in flags.items() if k in fields}
        module = self.linen.clone(**attributes)
        rngs = {"params": self.rngs()}  # Linen falls back on this stream for any other.
        if self.collections is None:
            outputs, variables = module.init_with_output(rngs, *args, method=method, **kwargs)
            self._hold(core.unfreeze(linen.meta.unbox(variables)))
            return outputs
        changing = [name for name in self.collections if name != "params"]
        with linen.intercept_methods(self._intercept):
            outputs, changed = module.apply(
                self.get_variables(), *args, method=method, rngs=rngs, mutable=changing, **kwargs
            )
        for name in changing if self.training else ():
            _map_variables(lambda held, value: held.set_value(value), getattr(self, name), core.unfreeze(changed[name]))
        return outputs


def _nest_by_dots(names: Iterable[str]) -> dict[str, Any]:
    """Return nested dicts that hold each name at the path that its dots spell."""
    tree: dict[str, Any] = {}
    for name in names:
        *owners, last = name.split(".")
        node = tree
        for owner in owners:
            if not isinstance(node.get(owner), dict):
                node[owner] = {}
            node = node[owner]
        node[last] = name
    return tree


class LinenAdapter(NnxAdapter):
    def __init__(self, module: Any, variables: Any = None, forward: Any = None) -> None:
        if isinstance(module, linen.Module):
            module, variables = LinenModule(module, variables), None
        super().__init__(module, variables, forward)

    @staticmethod
    def accepts(module: object) -> bool:
        return isinstance(module, linen.Module | LinenModule)

    @property
    def is_initialized(self) -> bool:
        return self.module.collections is not None

    def initialize(self, x: Any, seed: int, what: str, rows: int) -> None:
        try:
            self.module.initialize(lambda own, x: modes.call(own, x, True, None, None, self._forward), x, seed)
        except Exception as error:
            if better := shape_errors.explain(error, self.module, what, x, rows):
                raise better from error
            raise

    def require_initialized(self) -> None:
        self.module.get_variables()

    def get_variables(self) -> dict[str, Any]:
        return self.module.get_variables()

    def set_variables(self, variables: Any) -> None:
        self.module.set_variables(variables)

    def layout(self) -> Layout:
        return {**super().layout(), **self.module.stored_structure()}

    def restore(
        self, stored: Any, source: Any, *, layout: Any = None, strict: bool = True, excuse_added: bool = False
    ) -> Any:
        if not self.is_initialized:
            self.module.adopt(stored, layout)
        return super().restore(stored, source, layout=layout, strict=strict)


def _map_variables(function: Any, *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, nnx.Variable))
