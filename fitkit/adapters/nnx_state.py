"""Naming and choosing the arrays of an NNX module."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
from flax import nnx

from fitkit import compat
from fitkit.adapters.base import Filter, Leaf, Path, dotted
from fitkit.adapters.filters import is_part_of

# Is given the path of a Variable and the Variable itself.
Predicate: TypeAlias = Callable[[Path, object], bool]

_LEARNED = (nnx.Param, nnx.BatchStat)


def predicate(chosen: Filter) -> Predicate:
    """Return a user's filter as a function. It is an NNX filter in which a string also matches a part of the path."""
    if isinstance(chosen, list | tuple):
        alternatives = [predicate(item) for item in chosen]
        return lambda path, variable: any(matches(path, variable) for matches in alternatives)
    if isinstance(chosen, nnx.Module):
        raise TypeError(f'A filter is needed, not the {type(chosen).__name__} itself. Give its path, such as "head".')
    matches_in_nnx = nnx.filterlib.to_predicate(chosen)
    if isinstance(chosen, str):
        return lambda path, variable: is_part_of(chosen, path) or matches_in_nnx(path, variable)
    return matches_in_nnx


def variables_by_path(module: nnx.Module, variable_type: type) -> dict[Path, nnx.Variable[Leaf]]:
    """Return the module's Variables of one type, such as `nnx.Param`."""
    return dict(nnx.to_flat_state(nnx.state(module, variable_type)))


def named_leaves(module: nnx.Module, *filters: nnx.filterlib.Filter) -> dict[str, Leaf]:
    """Return the module's arrays by their paths, which are joined by dots, as in "layers.0.kernel"."""
    leaves = jax.tree.leaves_with_path(compat.as_pure(nnx.state(module, *filters)))
    named = {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("Two of the module's arrays have the same dotted path. Take the dots out of its keys.")
    return named


def transient_names(module: nnx.Module) -> set[str]:
    """Return the names of the module's sown values, caches and perturbations, but not of its random streams."""
    return set(named_leaves(module, _is_transient))


def unlearned_names(module: nnx.Module, excluding: Collection[Path] = ()) -> set[str]:
    """Return the names of the arrays that are neither a Param nor a BatchStat. A call may have added any of them."""

    def is_unlearned(path: Path, variable: object) -> bool:
        return not isinstance(variable, _LEARNED) and path not in excluding

    return set(named_leaves(module, is_unlearned))


def gathered_values(module: nnx.Module) -> dict[str, list[Leaf]]:
    """Return the arrays of the Variables that are not learned, under names such as "encoder.kl (Loss)"."""
    flat = nnx.to_flat_state(nnx.state(module, nnx.Not((*_LEARNED, nnx.RngState))))
    return {f"{dotted(path)} ({type(holder).__name__})": jax.tree.leaves(holder) for path, holder in flat}


def _is_transient(path: Path, variable: object) -> bool:
    if isinstance(variable, nnx.Intermediate | nnx.Perturbation | nnx.Cache):
        return True
    if not isinstance(variable, nnx.Variable) or isinstance(variable, _LEARNED):
        return False
    return type(variable.get_value()) is tuple  # `sow` takes any type of Variable, and appends to a tuple in it.
