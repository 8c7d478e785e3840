"""Nested containers of arrays, whose leaves go by names such as x['image'].

These are the trees in which users give their data: dicts, tuples, named tuples, dataclasses and lists of arrays. Unlike
in `jax.tree`, a list of plain numbers is a leaf, and a dict keeps its order. `lists.py` decides whether a user's list
of arrays holds several inputs, or the rows of one.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from fitkit.errors import DataError

# Arrays in nested containers. Python's types cannot describe that, so this name only tells the reader.
PyTree: TypeAlias = Any

# What a tree holds: an array, or something that can become one, such as a list or a data frame.
Leaf: TypeAlias = Any

# Deeper trees would overflow Python's stack, here or in JAX.
_MAX_DEPTH = 100
# The commonest leaves. They are ruled out first, since every row of a source is looked at.
_PLAIN_VALUES = (np.ndarray, np.generic, int, float, str)


class RowList(list[Any]):
    """A list whose items are known to be the rows of one array, so that it is a leaf."""


def is_tree(value: object) -> bool:
    """Return whether `value` is a container of arrays. A tuple or a list of plain numbers or strings is one array."""
    if value is None or isinstance(value, _PLAIN_VALUES):
        return False
    if isinstance(value, tuple):
        return any(hasattr(item, "__len__") and not isinstance(item, str | bytes) for item in value)
    if isinstance(value, list):
        return not isinstance(value, RowList) and _starts_with_an_array(value)
    return isinstance(value, Mapping) or is_record(value)


def is_named_tuple(value: object) -> bool:
    """Return whether `value` is an instance of a `NamedTuple` or of a `namedtuple`."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_record(value: object) -> bool:
    """Return whether `value` is an instance of a dataclass that is not itself a kind of array."""
    return hasattr(type(value), "__dataclass_fields__") and not hasattr(value, "__array__")


def name_within(name: str, key: object) -> str:
    """Return the name of the entry `key` of the tree called `name`, such as x['image']. None means the whole tree."""
    return name if key is None else f"{name}[{key!r}]"


def map_named(
    function: Callable[[str, Leaf], Leaf], name: str, tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> PyTree:
    """Return the tree with each leaf replaced by `function(leaf_name, leaf)`. None stays None.

    The containers keep their types, except that any mapping becomes a dict. One that `is_leaf` marks is not entered.
    """
    if not is_tree(tree):
        return None if tree is None else function(name, tree)

    def visit(own_name: str, value: PyTree, depth: int) -> PyTree:
        if value is None:
            return None
        if not is_tree(value) or (is_leaf and is_leaf(value)):
            return function(own_name, value)
        if depth == _MAX_DEPTH:
            raise _too_deep()
        entries = _entries_of(value)
        mapped = {key: visit(name_within(own_name, key), item, depth + 1) for key, item in entries.items()}
        return _with_entries(value, mapped)

    return visit(name, tree, 0)


def map_leaves(function: Callable[[Leaf], Leaf], tree: PyTree) -> PyTree:
    """Return the tree with each leaf replaced by `function(leaf)`. None stays None."""
    return map_named(lambda _, leaf: function(leaf), "", tree)


def named_leaves(name: str, tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None) -> dict[str, Leaf]:
    """Return the leaves of the tree called `name`, in order, keyed by their names."""
    leaves: dict[str, Leaf] = {}
    map_named(leaves.setdefault, name, tree, is_leaf)
    return leaves


def named_arrays(x: PyTree, y: PyTree, weights: Leaf = None) -> dict[str, Leaf]:
    """Return every array of a data set or a batch, keyed by its name."""
    return named_leaves("x", x) | named_leaves("y", y) | named_leaves("weights", weights)


def in_builtin_containers(tree: PyTree) -> PyTree:
    """Return the tree with tuples for its named tuples and dicts for its dataclasses, which any file can hold."""
    if not is_tree(tree):
        return tree
    entries = {key: in_builtin_containers(item) for key, item in _entries_of(tree).items()}
    if isinstance(tree, tuple):
        return tuple(entries.values())
    return list(entries.values()) if isinstance(tree, list) else entries


def with_entry(tree: PyTree, key: object, value: PyTree) -> PyTree:
    """Return a container like `tree`, with another value under one of its keys or indices."""
    return _with_entries(tree, {**_entries_of(tree), key: value})


def _entries_of(tree: PyTree) -> Mapping[Any, PyTree]:
    """Return what a container holds, by key or index. A dataclass's settings, such as a number, are left out."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {
        key: item for key, item in fields.items() if hasattr(item, "shape") or isinstance(item, list) or is_tree(item)
    }


def _with_entries(tree: PyTree, entries: dict[Any, PyTree]) -> PyTree:
    """Return a container like `tree` that holds these entries."""
    if is_named_tuple(tree):
        return type(tree)._make(entries.values())
    if isinstance(tree, tuple):
        return tuple(entries.values())
    if isinstance(tree, list):
        return list(entries.values())
    if isinstance(tree, Mapping):
        return entries
    record = copy.copy(tree)
    for key, item in entries.items():
        object.__setattr__(record, key, item)  # The dataclass may be frozen.
    return record


def _starts_with_an_array(items: list[Any]) -> bool:
    """Return whether the first value in a list, within any containers, is an array with at least one axis."""
    first: Any = items
    for _ in range(_MAX_DEPTH):
        if not (isinstance(first, tuple | list | Mapping) or is_record(first)):
            return bool(getattr(first, "shape", ()))
        first = next(iter(first if isinstance(first, tuple | list) else _entries_of(first).values()), None)
    raise _too_deep()


def _too_deep() -> DataError:
    return DataError(
        f"The data's containers are nested more than {_MAX_DEPTH} deep, which is the limit. Put the arrays in one "
        "dict, and check that no container holds itself."
    )
