"""A module's arrays by path, and putting stored ones back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fitkit import compat
from fitkit.errors import ShapeError
from fitkit.shards import is_key, put, sharding_of


@dataclass(frozen=True)
class LoadReport:
    """The paths that were loaded, and for each of the others the reason why not."""

    loaded: tuple[str, ...]
    skipped: Mapping[str, str]


def named_leaves(module: Any, *filters: Any) -> dict[str, Any]:
    """Paths are joined by dots, as in "layers.0.kernel"."""
    leaves = jax.tree.leaves_with_path(compat.as_pure(nnx.state(module, *filters)))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("Two of the module's arrays have the same dotted path. Take the dots out of its keys.")
    return named


def describe(leaf: Any) -> str:
    if is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    return f"{jax.typeof(leaf).dtype} {np.shape(leaf)}"


def _fits(stored: Any, own: Any) -> bool:
    if describe(stored) == describe(own):
        return True
    source, target = stored.dtype, jax.typeof(own).dtype
    both_float = jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(target, jnp.floating)
    return both_float and stored.shape == np.shape(own) and source.itemsize < target.itemsize


def restore(module: Any, stored: Mapping[str, Any], source: Any, *, strict: bool = True) -> LoadReport:
    """Change nothing unless all is well. Floats may widen, and random streams may be absent on either side."""
    own, streams = named_leaves(module), named_leaves(module, nnx.RngState)
    skipped = {}
    for name in {**own, **stored}:
        if name not in stored:
            if name not in streams:
                skipped[name] = f"{describe(own[name])} in the model, but not stored"
        elif name not in own:
            if not name.endswith(("rngs.key", "rngs.count")):
                skipped[name] = f"{describe(stored[name])} stored, but not in the model"
        elif not _fits(stored[name], own[name]):
            skipped[name] = f"{describe(stored[name])} stored, but {describe(own[name])} in the model"
    loaded = tuple(name for name in own if name in stored and name not in skipped)
    if skipped and (strict or set(loaded) <= set(streams)):
        fix = "Build the model as it was saved" + (", or load what matches with strict=False." if strict else ".")
        lines = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
        raise ShapeError(f"{source} does not fit the model, which is unchanged:{lines}\n{fix}")

    def value(name: str) -> Any:
        if name not in loaded or is_key(stored[name]):
            return stored[name] if name in loaded else own[name]
        if is_key(own[name]):
            return jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(own[name]))
        if isinstance(own[name], np.ndarray):
            return np.array(stored[name], own[name].dtype)
        return put(np.asarray(stored[name], jax.typeof(own[name]).dtype), sharding_of(own[name]))

    nnx.update(module, jax.tree.unflatten(jax.tree.structure(nnx.state(module)), [*map(value, own)]))
    return LoadReport(loaded, skipped)
