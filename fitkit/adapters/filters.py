"""Choosing parameters by their paths: those that train, and those with a learning rate of their own."""

from collections.abc import Collection, Mapping, Sequence

from fitkit.adapters.base import Filter, Path, dotted
from fitkit.base.arguments import number_within
from fitkit.base.text import short_list

_MOST_PATHS_TO_LIST = 40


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


def no_match_error(what: str, chosen: Filter, param_paths: Sequence[Path]) -> ValueError:
    """Return the error for a filter that matches no parameter. It lists the paths that there are."""
    listed = short_list([dotted(path) for path in param_paths], _MOST_PATHS_TO_LIST)
    return ValueError(f"{what} is {chosen!r}, which matches none of the module's parameters: {listed}.")


def is_frozen(layer: Path, param_paths: Collection[Path], trained: Collection[Path]) -> bool:
    """Return whether none of a layer's parameters train. A layer that has none goes by the layer that holds it."""
    own = [path for path in param_paths if path[: len(layer)] == layer]
    if layer and not own:
        return is_frozen(layer[:-1], param_paths, trained)
    return not any(path in trained for path in own)
