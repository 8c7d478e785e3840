"""What a saved model holds: all of a model's arrays or a chosen few, and what is known about its data."""

import numpy as np

from fitkit.adapters.base import Filter, Leaf, dotted
from fitkit.base.text import short_list
from fitkit.inference.probe import take_probe
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.prepared import stored_preparation
from fitkit.storage.saved_model import StoredModel


def arrays_to_save(parts: ModelParts, only: Filter | None) -> dict[str, Leaf]:
    """Return the model's arrays by name, or those that the filter `only` matches."""
    arrays = parts.adapter.named_arrays()
    if only is None:
        return arrays
    chosen = parts.adapter.names_matching("only", only)
    _warn_of_unsaved_training(parts, only, chosen)
    return {name: array for name, array in arrays.items() if name in chosen}


def _warn_of_unsaved_training(parts: ModelParts, only: Filter, chosen: set[str]) -> None:
    if not parts.trained_steps.count:
        return
    blueprint, _ = parts.adapter.split(parts.update.trainable)
    if left_out := [name for name in map(dotted, blueprint.param_paths) if name not in chosen]:
        parts.warner.warn(
            "partial_save",
            f"only={_as_written(only)} leaves out weights that this model trains: {short_list(left_out)}. So the file "
            "and the weights from before training do not make up this model. Save those too, or freeze them with "
            "fk.compile(trainable=...).",
        )


def stored_model_of(parts: ModelParts, arrays: dict[str, np.ndarray], only: Filter | None) -> StoredModel:
    """Return what to write for a model, given the result of `arrays_to_save` on the host."""
    return StoredModel(
        weights=arrays,
        classes=parts.vocabulary.classes,
        columns=parts.vocabulary.columns,
        image_shape=parts.vocabulary.image_shape,
        layout=parts.adapter.layout(),
        probe=take_probe(parts),
        scales=parts.training_scales,
        step=parts.trained_steps.count,
        only=None if only is None else _as_written(only),
        preparation=stored_preparation(parts),
    )


def _as_written(chosen: Filter) -> str:
    """Return a filter much as its user wrote it, to be shown in a message."""
    if isinstance(chosen, list | tuple):
        return f"[{', '.join(map(_as_written, chosen))}]"
    return getattr(chosen, "__name__", None) or repr(chosen)
