"""How inputs and the mode reach a model's `__call__`, whatever its library."""

import inspect
from collections.abc import Callable, Hashable

import jax

from fitkit.adapters.masks import mask_arguments
from fitkit.base.trees import PyTree
from fitkit.data.ragged.padding import PaddedInputs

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


def call_with_inputs(
    function: Callable[..., PyTree], x: PyTree, extra: dict[str, object], receiver: Callable[..., object]
) -> PyTree:
    """Call `function` with the inputs, and with the keywords in `extra`.

    A dict of inputs is passed by keyword, and a tuple by position. So is a named tuple or a list, unless `receiver`
    takes it as one argument. That is `function` itself, or the function to which it passes all of its arguments on.
    """
    if isinstance(x, PaddedInputs):
        extra = extra | mask_arguments(receiver, x)
        x = x.x
    if isinstance(x, dict):
        return function(**x, **extra)
    if type(x) is tuple:
        return function(*x, **extra)
    if not isinstance(x, tuple | list) or _has_no_room_for(receiver, len(x)):
        return function(x, **extra)
    try:
        return function(*x, **extra)
    except AttributeError as error:
        # A function with optional parameters has room for the fields, and yet may ask its first argument for them.
        if error.name not in getattr(x, "_fields", ()):
            raise
    return function(x, **extra)


def _has_no_room_for(function: Callable[..., object], count: int) -> bool:
    """Return whether a function can be called with one input, but not with `count` of them by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    inputs = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return False
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not is_positional or parameter.name in (*TRUE_IN_TRAINING, *FALSE_IN_TRAINING, "rngs"):
            break
        inputs.append(parameter)
    required = [parameter for parameter in inputs if parameter.default is parameter.empty]
    return len(required) <= 1 and len(inputs) < count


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
