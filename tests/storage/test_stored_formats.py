"""What any release stored, on either stack, opens whole."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT
from stored_formats import X, compiled, fit, lora_model, three_fits

import fitkit as fk

EXAMPLES = sorted((ROOT / "tests" / "stored").glob("v*"))
# JAX cannot read the exports of its later versions.
NOT_NEWER = [path for path in EXAMPLES if tuple(map(int, path.name.split("-")[-1].split("."))) <= jax.__version_info__]


@pytest.fixture(params=EXAMPLES, ids=lambda path: path.name)
def example(request):
    return request.param


@pytest.fixture
def expected(example):
    return json.loads((example / "expected.json").read_text())


def test_stored_weights_give_their_predictions(example, expected):
    for name, key in (("model.safetensors", "model"), ("run", "last")):
        model = compiled()
        model.load(example / name)
        predictions = model.get_preds(X)
        np.testing.assert_allclose(predictions.outputs, expected[key], atol=1e-5)
        assert set(predictions.decoded) <= {"ant", "bee", "cow"}


@pytest.mark.parametrize("folder", sorted((ROOT / "tests" / "stored").glob("adapter-*")), ids=lambda path: path.name)
def test_a_stored_adapter_gives_its_predictions(folder):
    model = lora_model()
    model.load(folder / "adapter.safetensors", only=nnx.LoRAParam)
    predictions = model.get_preds(X)
    np.testing.assert_allclose(predictions.outputs, json.loads((folder / "outputs.json").read_text()), atol=1e-5)
    assert predictions.classes == ("ant", "bee", "cow")


def test_stored_predictions_open_whole(example, expected):
    stored = fk.Predictions.load(example / "predictions.npz")
    np.testing.assert_allclose(stored.outputs, expected["model"], atol=1e-5)
    assert stored.classes == ("ant", "bee", "cow")
    assert stored.x.tolist() == X.tolist()
    assert stored.report()["ant"]["support"] == 7


def test_a_stored_config_is_that_of_the_loaded_model(example):
    model = compiled()
    model.load(example / "run")
    assert fk.Config.from_json((example / "config.json").read_text()) == model.config


def test_a_stored_state_agrees_with_its_run(example):
    state = fk.TrainerState.from_json((example / "state.json").read_text())
    assert (state.step, state.history) == (7, fk.History.load(example / "run"))


def test_a_stored_run_resumes(example, expected, tmp_path):
    resumed = fit(shutil.copytree(example / "run", tmp_path / "run"))
    np.testing.assert_allclose(resumed.history.steps["loss"], expected["losses"], rtol=1e-4)
    assert fk.History.load(tmp_path / "run") == resumed.history


@pytest.mark.parametrize("example", [path for path in EXAMPLES if (path / "three fits").exists()], ids=lambda p: p.name)
def test_a_stored_run_of_several_fits_resumes(example, expected, tmp_path):
    resumed = three_fits(shutil.copytree(example / "three fits", tmp_path / "run"))
    np.testing.assert_allclose(resumed.history.steps["loss"], expected["three fits"], rtol=1e-4)


def test_stored_exports_give_the_models_outputs():
    for example in NOT_NEWER:
        expected = json.loads((example / "expected.json").read_text())
        function = jax.export.deserialize(bytearray((example / "export.jax").read_bytes()))
        np.testing.assert_allclose(function.call(X), expected["model"], atol=1e-5)
