"""How inputs and the mode reach a model's `__call__`, whatever its library."""

import inspect
from collections.abc import Callable, Hashable

import jax

from fitkit.base.trees import PyTree

# The names under which layers ask for the mode, as arguments or as attributes.
TRUE_IN_TRAINING = ("train", "training", "is_training")
FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def mode_flags(train: bool) -> dict[str, bool]:
    """Return the value of every flag by which a layer may ask for the mode."""
    return dict.fromkeys(TRUE_IN_TRAINING, train) | dict.fromkeys(FALSE_IN_TRAINING, not train)


def keyword_names(function: Callable[..., object]) -> set[str]:
    """Return the names of the parameters that can be given by keyword. A `**kwargs` does not count."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It is not callable, or it is built in and has no signature.
        return set()
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {parameter.name for parameter in parameters if parameter.kind in by_keyword}


def call_with_inputs(function: Callable[..., PyTree], x: PyTree, extra: dict[str, object]) -> PyTree:
    """Call `function` with the keywords in `extra`. A tuple of inputs is passed by position, and a dict by keyword."""
    if isinstance(x, tuple):
        return function(*x, **extra)
    if isinstance(x, dict):
        return function(**x, **extra)
    return function(x, **extra)


def is_axis_bound(axis_name: Hashable) -> bool:
    """Return whether the caller is inside a `vmap` or a `shard_map` with this axis name.

    A BatchNorm that was written for `pmap` names the axis of the devices. A step here is one program over the whole
    batch, so no such axis exists, and the layer gets the same statistics without it.
    """
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True
