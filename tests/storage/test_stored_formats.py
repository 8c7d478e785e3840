"""What any release stored, on either stack, opens whole."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT
from stored_formats import X, compiled, fit

import fitkit as fk


@pytest.mark.parametrize("example", sorted((ROOT / "tests" / "stored").glob("v*")), ids=lambda path: path.name)
def test_a_stored_example_opens_and_resumes(example, tmp_path):
    expected = json.loads((example / "expected.json").read_text())
    for name, key in (("model.safetensors", "model"), ("run", "last")):
        model = compiled()
        model.load(example / name)
        predictions = model.get_preds(X)
        np.testing.assert_allclose(predictions.outputs, expected[key], atol=1e-5)
        assert set(predictions.decoded) <= {"ant", "bee", "cow"}
    stored = fk.Predictions.load(example / "predictions.npz")
    np.testing.assert_allclose(stored.outputs, expected["model"], atol=1e-5)
    assert (stored.classes, stored.x.tolist(), stored.report()["ant"]["support"]) == (
        ("ant", "bee", "cow"),
        X.tolist(),
        7,
    )
    assert fk.Config.from_json((example / "config.json").read_text()) == model.config
    state = fk.TrainerState.from_json((example / "state.json").read_text())
    assert (state.step, state.history) == (7, fk.History.load(example / "run"))
    resumed = fit(shutil.copytree(example / "run", tmp_path / "run"))
    np.testing.assert_allclose(resumed.history.steps["loss"], expected["losses"], rtol=1e-4)
    assert fk.History.load(tmp_path / "run") == resumed.history
    # JAX reads the exports of its older versions only.
    if jax.__version_info__ >= tuple(map(int, example.name.split("-")[-1].split("."))):
        function = jax.export.deserialize(bytearray((example / "export.jax").read_bytes()))
        np.testing.assert_allclose(function.call(X), expected["model"], atol=1e-5)
