"""Handing a model the masks of a padded batch, under the names that it asks for.

`mask` is that of the first input whose rows differ in length. Each input also has one of its own, such as `source_mask`
for the input `source`.
"""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fitkit.base.trees import PyTree, name_within
from fitkit.data.ragged.padding import PaddedInputs

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def mask_arguments(
    receiver: Callable[..., object], inputs: PaddedInputs, *, taken: int | None = None
) -> dict[str, object]:
    """Return the masks that `receiver` names and that the inputs do not fill themselves.

    Args:
        receiver: The function that will be called.
        inputs: The inputs. For those that were not padded, only a mask that has no default is given, all True.
        taken: The number of arguments that it gets by position. None means that it gets the inputs alone.
    """
    # In Flax's own layers, such as attention, a mask has another shape.
    if (getattr(receiver, "__module__", None) or "").startswith("flax."):
        return {}
    try:
        parameters = inspect.signature(receiver).parameters
    except (TypeError, ValueError):
        return {}
    x = inputs.x
    positional = [name for name, parameter in parameters.items() if parameter.kind in _BY_POSITION]
    named = _by_parameter(x, positional) if taken is None or isinstance(x, dict) else {}
    filled = named.keys() if taken is None else positional[:taken]
    offers = {"mask": ("x", x)} | {f"{parameter}_mask": entry for parameter, entry in named.items()}

    masks: dict[str, object] = {}
    for keyword, (name, arrays) in offers.items():
        parameter = parameters.get(keyword)
        if parameter is None or keyword in filled or parameter.kind is parameter.POSITIONAL_ONLY:
            continue
        if inputs.padding is not None and (axis := inputs.padding.axis_of(name)) is not None:
            masks[keyword] = inputs.padding.mask(axis)
        elif parameter.default is parameter.empty and (mask := _all_real(arrays)) is not None:
            masks[keyword] = mask
    return masks


def _all_real(x: PyTree) -> jax.Array | None:
    """Return the mask of inputs that were not padded, or None if they have no axis that could hold positions."""
    sequences = [array for array in jax.tree.leaves(x) if jnp.ndim(array) > 1]
    return jnp.ones(sequences[0].shape[:2], bool) if sequences else None


def _by_parameter(x: PyTree, positional: list[str]) -> dict[str, tuple[str, PyTree]]:
    """Return, for each parameter that an input fills, that input's name in the data and its arrays."""
    if isinstance(x, dict):
        return {key: (name_within("x", key), value) for key, value in x.items()}
    if isinstance(x, tuple | list):
        pairs = enumerate(zip(positional, x, strict=False))
        return {parameter: (name_within("x", index), value) for index, (parameter, value) in pairs}
    return dict.fromkeys(positional[:1], ("x", x))
