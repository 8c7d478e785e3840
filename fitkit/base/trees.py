"""Nested dicts and tuples of arrays, whose leaves go by names such as x['image'].

These are the trees in which users give their data. Unlike in `jax.tree`, a list is a leaf, and a dict keeps its order.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# Arrays in nested containers. Python's types cannot describe that, so this name only tells the reader.
PyTree: TypeAlias = Any

# What a tree holds: an array, or something that can become one, such as a list or a data frame.
Leaf: TypeAlias = Any


def is_tree(value: object) -> bool:
    """Return whether `value` is a mapping or a tuple of arrays. A tuple of plain numbers or strings is one array."""
    if isinstance(value, tuple):
        return any(hasattr(item, "__len__") and not isinstance(item, str | bytes) for item in value)
    return isinstance(value, Mapping)


def name_within(name: str, key: object) -> str:
    """Return the name of the entry `key` of the tree called `name`, such as x['image']. None means the whole tree."""
    return name if key is None else f"{name}[{key!r}]"


def map_named(function: Callable[[str, Leaf], Leaf], name: str, tree: PyTree) -> PyTree:
    """Return the tree with each leaf replaced by `function(leaf_name, leaf)`. None stays None."""
    if tree is None:
        return None
    if not is_tree(tree):
        return function(name, tree)
    if isinstance(tree, tuple):
        return tuple(map_named(function, name_within(name, index), item) for index, item in enumerate(tree))
    return {key: map_named(function, name_within(name, key), item) for key, item in tree.items()}


def map_leaves(function: Callable[[Leaf], Leaf], tree: PyTree) -> PyTree:
    """Return the tree with each leaf replaced by `function(leaf)`. None stays None."""
    return map_named(lambda _, leaf: function(leaf), "", tree)


def named_leaves(name: str, tree: PyTree) -> dict[str, Leaf]:
    """Return the leaves of the tree called `name`, in order, keyed by their names."""
    leaves: dict[str, Leaf] = {}
    map_named(leaves.__setitem__, name, tree)
    return leaves


def named_arrays(x: PyTree, y: PyTree, weights: Leaf = None) -> dict[str, Leaf]:
    """Return every array of a data set or a batch, keyed by its name."""
    return named_leaves("x", x) | named_leaves("y", y) | named_leaves("weights", weights)
