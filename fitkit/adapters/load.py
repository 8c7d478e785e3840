"""A module's arrays by path, and putting stored ones back."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fitkit import compat
from fitkit.adapters.base import LoadReport
from fitkit.errors import ShapeError
from fitkit.parallel.arrays import is_key, put, sharding_of
from fitkit.storage.named_arrays import Layout, describe, dtype_of, owner_of, stream_names

_LEARNED = (nnx.Param, nnx.BatchStat)
_ATTENTION_CACHE = ("cached_key", "cached_value", "cache_index")
_TUPLE_ITEM = re.compile(r"(.+?)(\.\d+)+", re.DOTALL)


def named_leaves(module: nnx.Module, *filters: nnx.filterlib.Filter) -> dict[str, Any]:
    """Return the module's arrays by their paths, which are joined by dots, as in "layers.0.kernel"."""
    leaves = jax.tree.leaves_with_path(compat.as_pure(nnx.state(module, *filters)))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("Two of the module's arrays have the same dotted path. Take the dots out of its keys.")
    return named


def _is_transient(path: tuple[Any, ...], value: object) -> bool:
    if isinstance(value, nnx.Intermediate | nnx.Perturbation | nnx.Cache):
        return True
    # `sow` takes any type of Variable, and appends to a tuple in it.
    return isinstance(value, nnx.Variable) and not isinstance(value, _LEARNED) and type(value.get_value()) is tuple


def transient_names(module: nnx.Module) -> set[str]:
    """Return the names of the module's sown values, caches and perturbations, but not of its random streams."""
    return set(named_leaves(module, _is_transient))


def unlearned_names(module: nnx.Module, excluding: Collection[tuple[Any, ...]] = ()) -> set[str]:
    """Return the names of the arrays that are neither a Param nor a BatchStat. A call may have added any of them."""
    return set(named_leaves(module, lambda path, value: not isinstance(value, _LEARNED) and path not in excluding))


def _fits(stored: Any, own: Any) -> bool:
    if describe(stored) == describe(own):
        return True
    if is_key(stored) or is_key(own):
        return False
    source, target = dtype_of(stored), dtype_of(own)
    both_float = jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(target, jnp.floating)
    return both_float and np.shape(stored) == np.shape(own) and source.itemsize < target.itemsize


def _guess_gathered(stored: Mapping[str, Any], required: Collection[str]) -> set[str]:
    """Recognise streams, attention caches and sown tuples by name, for what was stored without a layout."""
    found = stream_names(stored) | {name for name in stored if name.rpartition(".")[2] in _ATTENTION_CACHE}
    for name in stored.keys() - set(required):
        # A list of parameters has such names too, but then the module has its other items.
        if (item := _TUPLE_ITEM.fullmatch(name)) and not any(own.startswith(f"{item[1]}.") for own in required):
            found.add(name)
    return found


def _converted(stored: Any, own: Any) -> Any:
    """Return the stored value with the type, the dtype and the devices of the module's own."""
    if is_key(stored):
        return stored
    if is_key(own):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(own))
    if isinstance(own, np.ndarray):
        return np.array(stored, own.dtype)
    if isinstance(own, np.generic):
        return np.array(stored, own.dtype)[()]
    if not isinstance(own, jax.Array) and np.asarray(stored).dtype == np.asarray(own).dtype:
        return np.asarray(stored).item()  # A JAX array would hold only 32 bits of a Python number.
    return put(np.asarray(stored, dtype_of(own)), sharding_of(own))


def restore(
    module: nnx.Module,
    stored: Mapping[str, Any],
    source: Path | str,
    *,
    strict: bool = True,
    layout: Layout | None = None,
    gathered: Collection[str] = (),
) -> LoadReport:
    """Put the stored arrays into the module, or raise a ShapeError and change nothing.

    Floats may widen. Random streams, sown values, caches and perturbations may be absent, or have other shapes, on
    either side. A stored array that the module lacks is passed over, unless it was a Param or a BatchStat.

    Args:
        module: The module to change.
        stored: The arrays by name.
        source: What to call them in an error.
        strict: False loads what fits, and reports the rest.
        layout: What `layout_of` returned for the stored module, if that was recorded.
        gathered: The names of other arrays of this module that may be absent or have other shapes.
    """
    own = named_leaves(module)
    optional = {*named_leaves(module, nnx.Any(nnx.RngState, _is_transient)), *gathered}
    dispensable = _guess_gathered(stored, own.keys() - optional) if layout is None else set(layout["gathered"])
    fitting = {name for name in own if name in stored and _fits(stored[name], own[name])}

    skipped = {}
    for name in {**own, **stored}:
        if name in fitting or name in optional:
            continue
        if name not in stored:
            skipped[name] = f"{describe(own[name])} in the model, but not stored"
        elif name in own:
            skipped[name] = f"{describe(stored[name])} stored, but {describe(own[name])} in the model"
        elif name not in dispensable:
            skipped[name] = f"{describe(stored[name])} stored, but not in the model"
    if skipped and (strict or fitting <= optional):
        fix = "Build the model as it was saved" + (", or load what matches with strict=False." if strict else ".")
        lines = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
        raise ShapeError(f"{source} does not fit the model, which is unchanged:{lines}\n{fix}")

    # A cache's index means nothing without its keys, and neither does a stream's count.
    for group in (transient_names(module), named_leaves(module, nnx.RngState).keys()):
        misfit_owners = {owner_of(name) for name in group if name in stored and name not in fitting}
        fitting -= {name for name in group if owner_of(name) in misfit_owners}

    leaves = [_converted(stored[name], leaf) if name in fitting else leaf for name, leaf in own.items()]
    nnx.update(module, jax.tree.unflatten(jax.tree.structure(nnx.state(module)), leaves))
    return LoadReport(tuple(name for name in own if name in fitting), skipped)
