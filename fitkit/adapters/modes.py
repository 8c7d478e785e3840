"""Calling a throwaway copy of a module in training or evaluation mode."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import linen, nnx

_TRUE_IN_TRAINING = ("train", "training", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def mode_flags(train: bool) -> dict[str, bool]:
    return dict.fromkeys(_TRUE_IN_TRAINING, train) | dict.fromkeys(_FALSE_IN_TRAINING, not train)


def wraps_linen(module: Any) -> bool:
    return "linen" in vars(module)


def kind_of(module: Any) -> type:
    """The class that the user wrote."""
    return type(module.linen if wraps_linen(module) else module)


def _named_parameters(layer: Any) -> set[str]:
    try:
        parameters = inspect.signature(layer.__call__ if isinstance(layer, nnx.Module) else layer).parameters
    except (TypeError, ValueError):
        return set()
    return {name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _flag_arguments(layer: Any, train: bool) -> dict[str, Any]:
    """The mode arguments that `layer` takes; a flag that it also has as an attribute is set there."""
    names, attributes = _named_parameters(layer), getattr(layer, "__dict__", {})
    is_flax_layer = type(layer).__module__.startswith("flax.")
    return {k: v for k, v in mode_flags(train).items() if k in names and not (is_flax_layer and k in attributes)}


def layers(module: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return [(path, node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


def set_mode(module: Any, train: bool) -> None:
    """Set every mode flag, but leave a pinned BatchNorm alone.

    `use_running_average=True` is a pin only while another layer is in training mode; otherwise it is just
    what `module.eval()` left behind.
    """
    nodes = [node for _, node in layers(module)]
    in_training = any(vars(node).get(name) is False for node in nodes for name in _FALSE_IN_TRAINING)
    pinned = [node for node in nodes if in_training and vars(node).get("use_running_average") is True]
    if callable(switch := getattr(module, "train" if train else "eval", None)):
        switch()
    for node in nodes:
        for name, value in mode_flags(train).items():
            if isinstance(vars(node).get(name, ...), bool | None):
                setattr(node, name, value)
        if vars(node).get("decode", False) is None:
            node.decode = False
        if hasattr(node, "set_view"):
            names = _named_parameters(node.set_view)
            takes_any = inspect.getfullargspec(node.set_view).varkw is not None
            flags = mode_flags(train).items()
            node.set_view(**{k: v for k, v in flags if k in names or (takes_any and k in _FALSE_IN_TRAINING)})
    for node in pinned:
        node.use_running_average = True


@functools.cache
def _pinned(kind: type) -> type:
    def call(self: Any, x: Any, use_running_average: Any = None, **kwargs: Any) -> Any:
        return kind.__call__(self, x, use_running_average=True, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call})


def pin(module: Any, frozen: Collection[tuple[Any, ...]]) -> None:
    """Make these BatchNorms use their statistics, also if their caller passes a flag."""
    if frozen and wraps_linen(module):
        module.pinned = frozenset(frozen)
    for path, node in layers(module) if frozen else ():
        if path in frozen and "use_running_average" in vars(node):
            node.use_running_average = True
            if type(node) is nnx.BatchNorm:
                object.__setattr__(node, "__class__", _pinned(nnx.BatchNorm))


def for_statistics(module: Any) -> None:
    """Make each BatchNorm's statistics those of the last batch, and turn dropout off."""
    if wraps_linen(module):
        module.forgets = True
    for _, node in layers(module):
        if isinstance(node, nnx.BatchNorm):
            node.momentum = 0.0
        elif isinstance(node, nnx.Dropout):
            node.rate = 0.0


def momenta(module: Any) -> dict[tuple[Any, ...], float]:
    """Of each BatchNorm; a Linen module knows its own after a call."""
    own = {path: node.momentum for path, node in layers(module) if isinstance(node, nnx.BatchNorm)}
    return own | dict(vars(module).get("momenta", ()))


@contextmanager
def watching(module: Any, see: Callable[[tuple[Any, ...], str, Any], None]) -> Iterator[None]:
    """Call `see(path, type's name, result)` whenever a layer's `__call__` returns, leaving the classes untouched."""
    paths = {id(layer): path for path, layer in layers(module)}

    def watch(frame: Any, event: str, result: Any) -> None:
        if event == "return" and frame.f_code.co_name == "__call__":
            if isinstance(layer := frame.f_locals.get("self"), linen.Module):
                see(("params", *layer.path) if layer.path else (), type(layer).__name__, result)
            elif id(layer) in paths and not wraps_linen(layer):
                see(paths[id(layer)], type(layer).__name__, result)

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)


class _WithFlags(nnx.Module):
    """Stands in for a layer of a Sequential, which does not hand mode arguments on."""

    def __init__(self, layer: Any, flags: dict[str, bool]) -> None:
        self.layer = layer
        self.flags = tuple(flags.items())

    def __getattr__(self, name: str) -> Any:
        if name == "layer" or name.startswith("_") or name == "set_view":
            raise AttributeError(name)
        return getattr(self.layer, name)

    def __call__(self, *args: Any, rngs: Any = None, **kwargs: Any) -> Any:
        if rngs is not None and "rngs" in _named_parameters(self.layer):
            kwargs["rngs"] = rngs
        return self.layer(*args, **{**dict(self.flags), **kwargs})


@contextmanager
def _flags_through_sequentials(module: Any, train: bool) -> Iterator[None]:
    sequences = [node.layers for _, node in layers(module) if isinstance(node, nnx.Sequential)]
    places = [(sequence, index, layer) for sequence in sequences for index, layer in enumerate(sequence)]
    wrapped = [(*place, flags) for place in places if (flags := _flag_arguments(place[2], train))]
    for sequence, index, layer, flags in wrapped:
        sequence[index] = _WithFlags(layer, flags)
    try:
        yield
    finally:
        for sequence, index, layer, _ in wrapped:
            sequence[index] = layer


def _wants_rngs(layer: Any) -> bool:
    if isinstance(layer, nnx.Sequential):
        return any(map(_wants_rngs, layer.layers))
    has_its_own = type(layer).__module__.startswith("flax.") and getattr(layer, "rngs", None) is not None
    return "rngs" in _named_parameters(layer) and not has_its_own


def call(module: Any, x: Any, train: bool, make_key: Any, method: str | None = None, forward: Any = None) -> Any:
    """Call the module, or one of its methods, with the inputs and the mode arguments that it names."""
    if forward is not None and method is None:
        with _flags_through_sequentials(module, train):
            return forward(module, x, train)
    target = module if method is None else getattr(module, method)
    positional, keywords = (x, {}) if isinstance(x, tuple) else ((), x) if isinstance(x, dict) else ((x,), {})
    arguments = _flag_arguments(target, train)
    if _wants_rngs(target):
        key: jax.Array = make_key()
        arguments["rngs"] = nnx.Rngs(key)
    with _flags_through_sequentials(module, train):
        return target(*positional, **keywords, **arguments)
