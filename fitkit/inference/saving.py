"""What a saved model holds: all of a model's arrays or a chosen few, and what is known about its data."""

import numpy as np

from fitkit.adapters.base import Filter, Leaf, ModelAdapter
from fitkit.inference.probe import take_probe
from fitkit.runtime.parts import ModelParts
from fitkit.storage.saved_model import StoredModel


def arrays_to_save(adapter: ModelAdapter, only: Filter | None) -> dict[str, Leaf]:
    """Return the model's arrays by name, or those that the filter `only` matches."""
    arrays = adapter.named_arrays()
    if only is None:
        return arrays
    chosen = adapter.names_matching("only", only)
    return {name: array for name, array in arrays.items() if name in chosen}


def stored_model_of(parts: ModelParts, arrays: dict[str, np.ndarray], only: Filter | None) -> StoredModel:
    """Return what to write for a model, given the result of `arrays_to_save` on the host."""
    return StoredModel(
        weights=arrays,
        classes=parts.vocabulary.classes,
        columns=parts.vocabulary.columns,
        layout=parts.adapter.layout(),
        probe=take_probe(parts),
        scales=parts.training_scales,
        step=parts.trained_steps.count,
        only=None if only is None else _as_written(only),
    )


def _as_written(chosen: Filter) -> str:
    """Return a filter much as its user wrote it, to be shown in a message."""
    if isinstance(chosen, list | tuple):
        return f"[{', '.join(map(_as_written, chosen))}]"
    return getattr(chosen, "__name__", None) or repr(chosen)
