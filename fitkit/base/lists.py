"""Telling a list of several arrays, such as the two inputs `[a, b]`, from a list of the rows of one array.

Users write both, and PyTorch's loaders turn every tuple into a list. The lengths decide: all arrays of a data set have
the same number of rows. Where both readings fit, the list holds rows, unless `preferring_trees` has marked it.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fitkit.base.trees import Leaf, PyTree, RowList, is_tree, map_named, named_leaves

Result = TypeVar("Result")

# A longer list is taken for rows without a look at each item.
_MOST_ARRAYS_IN_A_LIST = 100


class _LikelyTree(list[Any]):
    """A list that holds several arrays if the lengths allow it."""


def preferring_trees(tree: PyTree) -> PyTree:
    """Return the tree with its lists of arrays marked, so that `settle_lists` keeps them as trees where it can."""

    def mark(_: str, value: Leaf) -> Leaf:
        return _LikelyTree(map(preferring_trees, value)) if _is_list_of_arrays(value) else value

    return map_named(mark, "", tree, _is_list)


def has_lists(tree: PyTree) -> bool:
    """Return whether a tree has a list of arrays in it."""
    return any(map(_is_list_of_arrays, named_leaves("", tree, _is_list).values()))


def settle_lists(parts: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
    """Return the named parts of a data set, with each list that holds the rows of one array made a `RowList`."""
    if not any(map(is_tree, parts.values())):
        return parts
    values = [value for part in parts.values() for value in named_leaves("", part, _is_list).values()]
    lists = [value for value in values if _is_list_of_arrays(value)]
    if not lists:
        return parts
    row_count = _row_count([value for value in values if not _is_list_of_arrays(value)], lists)

    def settle(_: str, value: Leaf) -> Leaf:
        if not _is_list_of_arrays(value):
            return value
        if row_count is None or _length_of_items(value) != row_count:
            return RowList(value)
        if len(value) == row_count and can_stack(value) and not isinstance(value, _LikelyTree):
            return RowList(value)
        return [map_named(settle, "", preferring_trees(item), _is_list) for item in value]

    return {name: map_named(settle, name, part, _is_list) for name, part in parts.items()}


def can_stack(items: list[Any]) -> bool:
    """Return whether the arrays in a list are all of one shape."""
    shapes = {str([_shape_of(leaf) for leaf in named_leaves("", item).values()]) for item in items}
    return len(shapes) <= 1


def with_either_reading(use: Callable[[PyTree], Result], x: PyTree) -> Result:
    """Return `use(x)`. If the model refuses the lists in `x` as rows, it is offered them as several arrays.

    Inputs with no targets have no other length to be compared with, so only the model can tell.
    """
    try:
        return use(x)
    except Exception as as_rows:
        if not has_lists(x):
            raise
        try:
            return use(preferring_trees(x))
        except Exception:
            raise as_rows from as_rows.__cause__


def _row_count(arrays: list[Leaf], lists: list[list[Any]]) -> int | None:
    """Return the number of rows of a data set, or None if nothing speaks against reading every list as rows."""
    for array in arrays:
        if shape := _shape_of(array):
            return shape[0]
    if likely := [items for items in lists if isinstance(items, _LikelyTree)]:
        return _length_of_items(likely[0])
    lengths = {_length_of_items(items) for items in lists}
    if len(lists) == 1 or len(lengths) > 1 or None in lengths:
        return None
    can_be_rows = all(len(items) == len(lists[0]) and can_stack(items) for items in lists)
    return None if can_be_rows else lengths.pop()


def _length_of_items(items: list[Any]) -> int | None:
    """Return the length that all arrays in a list share, or None if there is none or the list is long."""
    if len(items) > _MOST_ARRAYS_IN_A_LIST:
        return None
    lengths = {_shape_of(leaf)[:1] for leaf in named_leaves("", items).values()}
    return next(iter(lengths.pop()), None) if len(lengths) == 1 else None


def _shape_of(leaf: Leaf) -> tuple[int, ...]:
    """Return an array's shape. Of a plain list or tuple, only the length is given."""
    return (len(leaf),) if isinstance(leaf, list | tuple | range) else tuple(getattr(leaf, "shape", ()))


def _is_list(value: object) -> bool:
    return isinstance(value, list)


def _is_list_of_arrays(value: object) -> bool:
    return isinstance(value, list) and is_tree(value)
