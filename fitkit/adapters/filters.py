"""Choosing a module's parameters by filter: those that train, and those with a rate of their own."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from fitkit.adapters.base import Path, dotted
from fitkit.base.arguments import number_within
from fitkit.base.text import some

Predicate = Callable[[Path, Any], bool]


def predicate(chosen: Any) -> Predicate:
    """An NNX filter, in which a string also matches a stretch of the path, such as "head" or "layers.2"."""
    if isinstance(chosen, list | tuple):
        parts = [*map(predicate, chosen)]
        return lambda path, value: any(part(path, value) for part in parts)
    if isinstance(chosen, nnx.Module):
        raise TypeError(f'A filter is needed, not the {type(chosen).__name__} itself. Give its path, such as "head".')
    own = nnx.filterlib.to_predicate(chosen)
    return lambda path, value: (isinstance(chosen, str) and f".{chosen}." in f".{dotted(path)}.") or own(path, value)


def _params(module: Any) -> list[tuple[Path, Any]]:
    return list(nnx.to_flat_state(nnx.state(module, nnx.Param)))


def matching(module: Any, what: str, chosen: Any) -> set[Path]:
    matches, params = predicate(chosen), _params(module)
    if not (found := {path for path, value in params if matches(path, value)}):
        paths = some([dotted(path) for path, _ in params], 40)
        raise ValueError(f"{what} is {chosen!r}, which matches none of the module's parameters: {paths}.")
    return found


def frozen_owners(module: Any, trained: set[Path]) -> frozenset[Path]:
    """The layers with statistics, none of whose parameters train; for one that has none, its parent's count."""
    params = [path for path, _ in _params(module)]

    def is_frozen(owner: Path) -> bool:
        owner = ("params", *owner[1:]) if owner[:1] == ("batch_stats",) else owner  # Linen keeps them apart.
        below = [path for path in params if path[: len(owner)] == owner]
        return not trained.intersection(below) if below or not owner else is_frozen(owner[:-1])

    owners = {path[:-1] for path, _ in nnx.to_flat_state(nnx.state(module, nnx.BatchStat))}
    return frozenset(filter(is_frozen, owners))


def resolve_scales(scales: Any) -> tuple[tuple[Any, float], ...]:
    pairs = scales.items() if isinstance(scales, Mapping) else scales or ()
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'lr_scales is {scales!r}, but it must pair filters with factors, as {{"body": 0.1}} does.')
    return tuple((chosen, number_within(f"lr_scales[{chosen!r}]", factor, 0)) for chosen, factor in pairs)
