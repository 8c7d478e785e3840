"""Choosing parameters by their paths: those that train, and those with a learning rate of their own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from fitkit.adapters.base import Filter, Path, dotted
from fitkit.base.arguments import number_within
from fitkit.base.text import short_list

_MOST_PATHS_TO_LIST = 40


class Intersection(NamedTuple):
    """A filter for the parameters that two filters both match, in a library that has no such filter of its own."""

    first: Filter
    second: Filter


def resolve_scales(
    scales: Mapping[Filter, float] | Sequence[tuple[Filter, float]] | None,
) -> tuple[tuple[Filter, float], ...]:
    """Check the `lr_scales` argument of `fk.compile`, and return it as pairs of a filter and a factor."""
    pairs = scales.items() if isinstance(scales, Mapping) else scales or ()
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'lr_scales is {scales!r}, but it must pair filters with factors, as {{"body": 0.1}} does.')
    return tuple((chosen, number_within(f"lr_scales[{chosen!r}]", factor, 0)) for chosen, factor in pairs)


def is_part_of(text: str, path: Path) -> bool:
    """Return whether `text`, such as "head" or "layers.2", spells consecutive whole keys of the path."""
    return f".{text}." in f".{dotted(path)}."


def names_spelled_by(chosen: Filter, names: Collection[str]) -> set[str]:
    """Return the dotted names of which a filter that is a text, or a list with texts, spells a part."""
    texts = [part for part in (chosen if isinstance(chosen, list | tuple) else [chosen]) if isinstance(part, str)]
    return {name for name in names if any(is_part_of(text, (name,)) for text in texts)}


def no_match_error(what: str, chosen: Filter, param_paths: Sequence[Path]) -> ValueError:
    """Return the error for a filter that matches no parameter. It lists the paths that there are."""
    listed = short_list([dotted(path) for path in param_paths], _MOST_PATHS_TO_LIST)
    return ValueError(f"{what} is {chosen!r}, which matches none of the module's parameters: {listed}.")


def frozen_test(param_paths: Collection[Path], trained: Collection[Path]) -> Callable[[Path], bool]:
    """Return a test of whether none of a layer's parameters train. One with none goes by the layer that holds it."""
    with_params = {prefix for path in param_paths for prefix in prefixes(path)}
    with_trained_params = {prefix for path in trained for prefix in prefixes(path)}

    def is_frozen(layer: Path) -> bool:
        while layer and layer not in with_params:
            layer = layer[:-1]
        return layer not in with_trained_params

    return is_frozen


def prefixes(path: Path) -> list[Path]:
    """Return the paths of the model, of each layer on the way to `path`, and `path` itself."""
    return [path[:length] for length in range(len(path) + 1)]
