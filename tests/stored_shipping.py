"""Writes the stored examples of an export and of a saved ensemble: `python tests/stored_shipping.py`."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import fitkit as fk

STORED = Path(__file__).parent / "stored"
PETS = pd.DataFrame(
    {
        "weight": np.arange(12.0) % 5,
        "coat": ["long", "short", "curly"] * 4,
        "kind": ["cat", "dog"] * 5 + ["fox"] * 2,
    },
    index=range(100, 112),
)
# The first fold lacks a class, and the second a category, so the tables differ in their outputs and their widths.
FOLDS = [PETS[PETS.kind != "fox"], PETS[PETS.coat != "curly"], PETS]


def linear(weights, x):
    return x @ weights


def build(table, shift=0):
    """A linear classifier whose weights are the same on every stack."""
    weights = np.sin(np.arange(table.width * table.outputs, dtype=np.float32) + shift).reshape(table.width, -1)
    return fk.compile(fk.Functional(linear, weights), loss="cross_entropy", prepare=table)


def pets_ensemble():
    return fk.Ensemble([build(fk.Table(rows, "kind"), shift) for shift, rows in enumerate(FOLDS, start=1)])


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the export.
    folder = STORED / f"ensemble-v1-jax-{jax.__version__}"
    folder.mkdir()
    ensemble = pets_ensemble()
    ensemble.save(folder / "ensemble.safetensors")
    ensemble.export(folder / "export.jax", PETS)
    (folder / "probabilities.json").write_text(json.dumps(ensemble.get_preds(PETS).preds.tolist()))
