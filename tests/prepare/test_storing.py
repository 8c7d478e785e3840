import copy
import json
import shutil

import numpy as np
import pytest
from helpers import quiet
from stored_preparation import FOLDER, X, Y, compiled, fit, stop_at

import fitkit as fk
from fitkit.prepare.base import to_json

OUTPUTS = json.loads((FOLDER / "outputs.json").read_text())


@pytest.mark.parametrize("name", ["model.safetensors", "run"])
@pytest.mark.parametrize("own", [None, fk.Standardize((X[:3], Y[:3]))], ids=["no prepare", "other rows"])
def test_a_loaded_model_takes_raw_rows_as_the_stored_one_did(name, own):
    model = compiled(own)
    model.load(FOLDER / name)
    np.testing.assert_allclose(model.predict(X), OUTPUTS, rtol=1e-5)
    np.testing.assert_allclose(copy.deepcopy(model).predict(X), OUTPUTS, rtol=1e-5)


@pytest.mark.parametrize("name", ["model.safetensors", "run", "export.jax"])
def test_every_stored_form_gives_the_preparation_back(name):
    np.testing.assert_allclose(to_json(fk.Standardize.load(FOLDER / name))["arrays"]["x"]["scale"], X.std(0))


def test_a_model_with_no_preparation_has_none_to_give(tmp_path):
    compiled().save(tmp_path / "model.safetensors")
    with pytest.raises(fk.CheckpointError, match="compiled without prepare="):
        fk.Standardize.load(tmp_path / "model.safetensors")


def test_a_preparation_of_another_width_is_refused():
    with pytest.raises(fk.ShapeError, match=r"3 columns in x.*2 columns in x.*fk.Standardize.load"):
        compiled(fk.Standardize(X[:, :2])).load(FOLDER / "model.safetensors")


def test_after_a_partial_load_a_model_keeps_its_own_preparation():
    model = compiled(fk.Standardize(2 * X))
    model.load(FOLDER / "model.safetensors", only="kernel")
    np.testing.assert_allclose(model.predict(2 * X), model.module((X - X.mean(0)) / X.std(0)), atol=1e-5)


def test_weights_that_were_trained_with_no_preparation_are_warned_of(tmp_path):
    plain = compiled()
    quiet(plain, (X / X.max(0), Y / Y.max())).fit(1)
    plain.save(tmp_path / "model.safetensors")
    with pytest.warns(fk.FitWarning, match="trained with no prepare="):
        compiled(fk.Standardize((X, Y))).load(tmp_path / "model.safetensors")


def test_a_changed_preparation_is_refused_on_resume(tmp_path):
    with pytest.raises(fk.CheckpointError, match=r"prepare: was Standardize with checksum \w+, is now"):
        fit(shutil.copytree(FOLDER / "run", tmp_path / "run"), rows=6)


@pytest.mark.slow
def test_a_resume_is_exact(tmp_path):
    fit(tmp_path / "broken", stop_at(3))
    resumed = fit(tmp_path / "broken")
    unbroken = fit(tmp_path / "unbroken")
    assert resumed.history == unbroken.history
    assert resumed.model.predict(X).tobytes() == unbroken.model.predict(X).tobytes()


def test_prepare_must_be_something_that_can_be_stored():
    with pytest.raises(TypeError, match=r"prepare is the class Standardize.*fk.Standardize\(train\)"):
        compiled(fk.Standardize)
