"""What a model can check once it has loaded weights, and what it says of inputs that it cannot take."""

import numpy as np
import pytest
from flax import linen, nnx
from helpers import blobs, quiet

import fitkit as fk

X, Y = blobs()


def dense(*widths):
    return fk.compile(linen.Sequential([linen.Dense(width) for width in widths]), loss="cross_entropy")


@pytest.mark.slow
def test_a_linen_model_with_no_variables_compares_shapes_with_the_file(tmp_path):
    saved = dense(5, 3)
    saved.predict(X)
    saved.save(tmp_path)
    model = dense(5, 2)
    with pytest.raises(fk.ShapeError, match="does not fit the model"):
        model.load(tmp_path)
    assert set(model.load(tmp_path, strict=False).skipped) == {"params.layers_1.kernel", "params.layers_1.bias"}
    assert model.predict(X).shape == (50, 2)
    np.testing.assert_array_equal(*(one.variables["params"]["layers_0"]["kernel"] for one in (model, saved)))


@pytest.mark.slow
def test_a_checkpoint_keeps_the_scale_of_the_training_data(tmp_path):
    trained, loaded = (fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy") for _ in range(2))
    quiet(trained, (X, Y), directory=tmp_path).fit(1)
    loaded.load(tmp_path)
    with pytest.warns(fk.FitWarning, match="was trained on values"):
        loaded.predict(X * 1000)


@pytest.mark.filterwarnings("ignore:shape requires ndarray")
def test_a_list_of_columns_into_a_linen_layer_is_explained():
    with pytest.raises(fk.ShapeError, match="list of 4 columns"):
        fk.compile(linen.Dense(3), loss="cross_entropy").evaluate(fk.Stream([(list(X.T), Y)]))


def with_activation(activation):
    return fk.compile(nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), activation), loss="mse")


def test_a_checkpoint_tells_of_another_activation(tmp_path):
    quiet(with_activation(nnx.relu), (X[:8], X[:8, :3]), directory=tmp_path).fit(1)
    with_activation(nnx.relu).load(tmp_path)
    with pytest.warns(fk.FitWarning, match="such as an activation"):
        with_activation(nnx.tanh).load(tmp_path)


def test_a_saved_model_that_the_run_has_left_behind_is_told(tmp_path):
    model = with_activation(nnx.relu)
    trainer = quiet(model, (X[:8], X[:8, :3]), directory=tmp_path)
    trainer.fit(1)
    model.save(tmp_path)
    with_activation(nnx.relu).load(tmp_path)
    trainer.fit(1)
    with pytest.warns(fk.FitWarning, match='which="last"'):
        model.load(tmp_path)
    model.load(tmp_path / "model.safetensors")
    model.load(tmp_path, which="last")
