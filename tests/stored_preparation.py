"""Writes the stored example of a model that has a preparation: `python tests/stored_preparation.py`."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from helpers import hook, quiet

import fitkit as fk

FOLDER = Path(__file__).parent / "stored" / "standardize-v1"
X = np.arange(24.0).reshape(8, 3) % 7 * [100, 1, 0.01] + [1500, 3, 0]
Y = X @ [200, 1e4, 0]


def compiled(prepare=None, outputs=1):
    layer = nnx.Linear(3, outputs, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))  # The same on every stack.
    return fk.compile(layer, loss="mse", lr=0.1, prepare=prepare)


def fit(directory, *callbacks, rows=8):
    model = compiled(fk.Standardize((X[:rows], Y[:rows])))
    trainer = quiet(model, (X, Y), batch_size=4, shuffle=False, directory=directory, if_exists="resume")
    trainer.fit(3, callbacks=callbacks)
    return trainer


def stop_at(step):
    return hook(step, on_interval=lambda run: run.stop())


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the export.
    FOLDER.mkdir()
    model = fit(FOLDER / "run", stop_at(3)).model
    model.save(FOLDER / "model.safetensors")
    model.export(FOLDER / "export.jax", X)
    (FOLDER / "outputs.json").write_text(json.dumps(model.predict(X).tolist()))
