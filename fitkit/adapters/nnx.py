"""Between the user's mutable module and the flat arrays of a pure step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fitkit import compat
from fitkit.adapters import modes
from fitkit.adapters.filters import Path, frozen_owners, matching
from fitkit.parallel.arrays import put, sharding_of


class Weights(NamedTuple):
    """Flat arrays: what the optimizer changes, and the rest, such as statistics and frozen parameters."""

    params: list[Any]
    variables: list[Any]


class Groups(NamedTuple):
    """Something for each kind of a module's arrays."""

    params: Any
    keys: Any
    counts: Any
    variables: Any


def changed_among(variables: list[Any], before: list[Any]) -> dict[int, Any]:
    """Inside a trace: those that a call has assigned to, by their place."""
    return {place: new for place, new in enumerate(variables) if new is not before[place]}


def with_changes(variables: list[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(place, old) for place, old in enumerate(variables)]


def spec_of(value: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(value)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def _is_trainable(path: Any, value: Any) -> bool:
    is_param = isinstance(value, nnx.Param)
    return is_param and all(jnp.issubdtype(spec_of(leaf).dtype, jnp.inexact) for leaf in jax.tree.leaves(value))


def _as_array(leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type:
        return leaf
    return jax.device_put(np.asarray(leaf, spec_of(leaf).dtype))


@dataclass(frozen=True)
class Blueprint:
    """A module without its arrays. Random streams are not carried: each call derives them from its key."""

    graph: Any
    trees: Groups
    specs: Groups
    frozen: frozenset[Path] = frozenset()  # The layers whose statistics stay as they are.

    @staticmethod
    def _owners(tree: Any, specs: list[Any]) -> list[tuple[Path, Any]]:
        flat = nnx.to_flat_state(jax.tree.unflatten(tree, specs))
        return [(path, variable) for path, variable in flat for _ in jax.tree.leaves(variable)]

    @functools.cached_property
    def owners(self) -> list[tuple[Path, Any]]:
        """The path and the Variable of each of the weights."""
        return self._owners(self.trees.params, self.specs.params) + self._owners(
            self.trees.variables, self.specs.variables
        )

    @functools.cached_property
    def param_paths(self) -> list[Path]:
        return [path for path, _ in self._owners(self.trees.params, self.specs.params)]

    @functools.cached_property
    def variable_paths(self) -> list[Path]:
        return [path for path, _ in self._owners(self.trees.variables, self.specs.variables)]

    @property
    def weights(self) -> Weights:
        return Weights(self.specs.params, self.specs.variables)

    def named_params(self, params: list[Any]) -> Any:
        """The parameters by path, as `nnx.Optimizer` gives them to Optax, so that masks work."""
        return compat.as_pure(jax.tree.unflatten(self.trees.params, params))

    def build(self, weights: Weights, train: bool, key_of: Callable[[int], jax.Array]) -> Any:
        """Make a copy of the module inside a trace. Stream i gets `key_of(i)`, counting from 1."""
        keys = [_keys_like(spec, key_of(number)) for number, spec in enumerate(self.specs.keys, 1)]
        counts = [jnp.zeros(spec.shape, spec.dtype) for spec in self.specs.counts]
        leaves = (weights.params, keys, counts, weights.variables)
        module = nnx.merge(self.graph, *map(jax.tree.unflatten, self.trees, leaves), copy=True)
        modes.set_mode(module, train)
        modes.pin(module, self.frozen)
        return module

    def variables_of(self, module: Any, before: list[Any]) -> list[Any]:
        """Read the variables of a built copy back, leaving out any that the call added."""
        specs = self.specs.variables
        if not specs:
            return []
        found = dict(jax.tree.leaves_with_path(nnx.state(module)))
        paths = [path for path, _ in jax.tree.leaves_with_path(jax.tree.unflatten(self.trees.variables, specs))]
        after = [same_type(jax.tree_util.keystr(p), found[p], spec) for p, spec in zip(paths, specs, strict=True)]
        return [
            old if path[:-1] in self.frozen else new
            for path, old, new in zip(self.variable_paths, before, after, strict=True)
        ]


def same_type(name: str, value: Any, like: Any) -> Any:
    """Keep a value that is carried from step to step in the shape and type that it came in."""
    found = spec_of(value)
    if found.shape != like.shape or (found.dtype != like.dtype and not _can_cast(found.dtype, like.dtype)):
        raise TypeError(
            f"{name} is {like.dtype}{list(like.shape)} before a step but {found.dtype}{list(found.shape)} after "
            "it. Create it with the shape and type that it will keep."
        )
    return value if found.dtype == like.dtype else jnp.asarray(value).astype(like.dtype)


def _can_cast(source: Any, target: Any) -> bool:
    return jnp.issubdtype(target, jnp.inexact) or not jnp.issubdtype(source, jnp.inexact)


def _keys_like(spec: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
    return jax.random.split(key, spec.shape) if spec.shape else key


def take_apart(module: Any, trainable: Any = None) -> tuple[Blueprint, Weights]:
    """The arrays are the module's own: copy them before donating."""
    chosen = None if trainable is None else matching(module, "trainable", trainable)

    def trains(path: Path, value: Any) -> bool:
        return (chosen is None or path in chosen) and _is_trainable(path, value)

    graph, *states = nnx.split(module, trains, nnx.RngKey, nnx.RngState, ...)
    leaves, trees = zip(*map(jax.tree.flatten, states), strict=True)
    arrays, specs = Groups(*leaves), Groups(*([*map(spec_of, group)] for group in leaves))
    blueprint = Blueprint(
        graph, Groups(*trees), specs, frozenset() if chosen is None else frozen_owners(module, chosen)
    )
    return blueprint, Weights([*map(_as_array, arrays.params)], [*map(_as_array, arrays.variables)])


def write_back(module: Any, blueprint: Blueprint, weights: Weights) -> None:
    params = jax.tree.unflatten(blueprint.trees.params, weights.params)
    nnx.update(module, params, jax.tree.unflatten(blueprint.trees.variables, weights.variables))


def learned_arrays(module: Any) -> list[Any]:
    """All but the random streams."""
    return jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState)))


def set_learned_arrays(module: Any, arrays: list[Any]) -> None:
    """Each goes where the one that it replaces is."""
    now, layout = jax.tree.flatten(nnx.state(module, nnx.Not(nnx.RngState)))
    pairs = zip(arrays, map(sharding_of, now), strict=True)
    nnx.update(module, jax.tree.unflatten(layout, [array if own is None else put(array, own) for array, own in pairs]))
