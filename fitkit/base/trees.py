"""Dicts and tuples of arrays, whose leaves go by names such as x['image']."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# Arrays in nested containers. Python's types cannot describe that, so this name only tells the reader.
PyTree: TypeAlias = Any


def is_tree(value: Any) -> bool:
    """A tuple of plain numbers or strings is one array."""
    if isinstance(value, tuple):
        return any(hasattr(item, "__len__") and not isinstance(item, str | bytes) for item in value)
    return isinstance(value, Mapping)


def name_within(name: str, key: Any) -> str:
    return name if key is None else f"{name}[{key!r}]"


def map_named(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    if not is_tree(tree):
        return None if tree is None else function(name, tree)
    if isinstance(tree, tuple):
        return tuple(map_named(function, name_within(name, key), item) for key, item in enumerate(tree))
    return {key: map_named(function, name_within(name, key), item) for key, item in tree.items()}


def named_leaves(name: str, tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_named(leaves.__setitem__, name, tree)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_named(lambda _, leaf: function(leaf), "", tree)


def named_arrays(x: Any, y: Any, weights: Any = None) -> dict[str, Any]:
    return named_leaves("x", x) | named_leaves("y", y) | named_leaves("weights", weights)
