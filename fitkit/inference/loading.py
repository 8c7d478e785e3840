"""What a model takes from a file besides the weights: the names of classes and columns, where they still hold."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from fitkit.adapters.base import LoadReport
from fitkit.data.encoder import Vocabulary
from fitkit.inference.probe import inputs_meet, repeats_probe, row_of, swaps_an_activation
from fitkit.runtime.parts import ModelParts
from fitkit.storage.saved_model import StoredModel


def names_after_loading(parts: ModelParts, stored: StoredModel, report: LoadReport) -> Vocabulary:
    """Return the model's names, now that it holds the stored weights that `report` lists.

    If some were skipped, the classes hold only if the model still gives the saved one's outputs, which one with a new
    head does not. The columns of the inputs hold if the layer that reads them was loaded.
    """
    known = parts.vocabulary
    if not report.skipped or (stored.probe and repeats_probe(parts, stored.probe)):
        return replace(known, classes=stored.classes or known.classes, columns=stored.columns or known.columns)
    columns = {name: names for name, names in stored.columns.items() if name.startswith("x")}
    if columns and _still_reads_the_columns(parts, stored, report):
        return replace(known, columns={**known.columns, **columns})
    return known


def _still_reads_the_columns(parts: ModelParts, stored: StoredModel, report: LoadReport) -> bool:
    if stored.probe:
        row = row_of(stored.probe)
    elif "x" in stored.columns:
        row = jax.ShapeDtypeStruct((len(stored.columns["x"]),), np.float32)
    else:
        return True  # With several inputs and no probe, the model cannot be asked. A fit may still rename them.
    return inputs_meet(parts, row, set(report.loaded))


def warn_of_another_architecture(parts: ModelParts, stored: StoredModel, report: LoadReport, path: Path) -> None:
    """Warn if the model has taken every stored weight, and yet gives other outputs than the one that was saved."""
    own_names = parts.adapter.named_weights().keys()
    if (
        report.skipped
        or not own_names <= set(report.loaded)
        or not parts.warner.is_due("other_architecture", str(path))
    ):
        return
    if stored.probe:
        differs = repeats_probe(parts, stored.probe) is False
    else:
        differs = stored.activations and swaps_an_activation(parts, stored.activations)
    if differs:
        parts.warner.warn(
            "other_architecture",
            f"The weights in {path} fit this model, but it computes other outputs with them than the model that saved "
            "them. Something without weights differs, such as an activation, the order of the layers or a layer's "
            "setting. Build the model as it was saved.",
            subject=str(path),
        )
