"""The order of classes and columns that a module was trained with, for when it is compiled a second time.

The names belong to a compiled model, but the weights that depend on their order belong to the module.
"""

import weakref
from collections.abc import Mapping
from typing import TypeAlias

# The classes or the columns of each array, in their order.
Orders: TypeAlias = tuple[tuple[object, ...], ...]

_by_module: dict[int, Orders] = {}  # Keyed by identity, since a module need not be hashable.


def remember_orders(module: object, *names: Mapping[str, tuple[object, ...]]) -> None:
    """Keep the order of these names for as long as the module lives."""
    if id(module) not in _by_module:
        weakref.finalize(module, _by_module.pop, id(module))
    _by_module[id(module)] = tuple(order for by_array in names for order in by_array.values())


def orders_of(module: object) -> Orders:
    """Return what `remember_orders` has kept for the module."""
    return _by_module.get(id(module), ())
