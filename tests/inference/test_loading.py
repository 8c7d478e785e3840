"""What a load says of another architecture, and which names a partial load keeps."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen, nnx
from helpers import quiet
from safetensors import safe_open

import fitkit as fk

X = np.ones((2, 2), np.float32)
TABLE = pd.DataFrame({"a": [1.0, 2.0], "b": [2.0, 1.0]})


def mlp(activation=nnx.relu, *, dropout=0.0, inputs=2, outputs=2, seed=0, dtype=None, **options):
    rngs = nnx.Rngs(seed)
    first = nnx.Linear(inputs, 4, dtype=dtype, rngs=rngs)
    net = nnx.Sequential(first, activation, nnx.Dropout(dropout, rngs=rngs), nnx.Linear(4, outputs, rngs=rngs))
    return fk.compile(net, loss="cross_entropy", **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    model = mlp()
    quiet(model, (TABLE, ["no", "yes"])).fit(1)
    model.save(path)
    return path


@pytest.mark.parametrize("activation", [nnx.tanh, nnx.gelu])
def test_another_activation_is_told(saved, activation):
    with pytest.warns(fk.FitWarning, match="computes other outputs.*activation"):
        mlp(activation).load(saved)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"dropout": 0.5},
        {"precision": "bfloat16"},
        {"dtype": jnp.bfloat16},
        {"activation": lambda x: jnp.where(x > 0, x, 0)},
        {"activation": nnx.tanh, "allow": "other_architecture"},
    ],
)
def test_the_same_function_loads_without_a_word(saved, options):
    assert not mlp(**options).load(saved).skipped


def test_a_model_that_has_never_run_is_probed_too(tmp_path):
    mlp().save(tmp_path)
    with pytest.warns(fk.FitWarning, match="computes other outputs"):
        mlp(nnx.tanh).load(tmp_path)


def test_a_linen_model_on_ids_with_another_activation_is_told(tmp_path):
    def model_with(activation):
        net = linen.Sequential([lambda ids: ids, linen.Embed(5, 2), activation])
        return fk.compile(net, loss="mse")

    model = model_with(linen.relu)
    model.predict(np.array([[4, 3, 2]]))
    model.save(tmp_path)
    model_with(linen.relu).load(tmp_path)
    with pytest.warns(fk.FitWarning, match="computes other outputs"):
        model_with(linen.tanh).load(tmp_path)


def test_a_model_that_samples_is_not_probed(tmp_path):
    class Noisy(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            self.rngs = nnx.Rngs(0)

        def __call__(self, x):
            return self.layer(x) + self.rngs.normal(x.shape)

    fk.compile(Noisy(), loss="mse").save(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        assert '"probe": null' in file.metadata()["fitkit"]


def test_the_file_does_not_depend_on_the_values_that_the_model_has_seen(tmp_path):
    metadata = []
    for factor in (1, 2):
        model = mlp()
        model.predict(factor * X)
        model.save(tmp_path)
        with safe_open(tmp_path / "model.safetensors", "np") as file:
            metadata.append(file.metadata())
    assert metadata[0] == metadata[1]


def test_columns_are_matched_by_name_after_an_array_was_skipped(tmp_path):
    model = fk.compile(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), loss="mse")
    quiet(model, (TABLE, np.ones(2))).fit(1)
    model.module.kernel[...] = jnp.array([[1.0], [10.0]])
    model.save(tmp_path)
    other = fk.compile(nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0)), loss="mse")
    assert list(other.load(tmp_path, strict=False).skipped) == ["bias"]
    assert other.predict(pd.DataFrame({"b": [2.0], "a": [1.0]})).item() == 21


def test_a_new_head_keeps_the_columns_but_not_the_classes(saved):
    model = mlp(outputs=3)
    model.load(saved, strict=False)
    np.testing.assert_array_equal(model.predict(TABLE[["b", "a"]]), model.predict(TABLE.to_numpy()))
    assert model.get_preds(TABLE).classes != ("no", "yes")


def test_a_new_head_can_be_trained_on_other_columns(saved):
    model = mlp(outputs=3)
    model.load(saved, strict=False)
    other = TABLE.set_axis(["c", "d"], axis=1)
    quiet(model, (other, [0, 2])).fit(1)
    np.testing.assert_array_equal(model.predict(other[["d", "c"]]), model.predict(other.to_numpy()))


def test_a_new_first_layer_does_not_take_the_columns(saved):
    model = mlp(inputs=3)
    model.load(saved, strict=False)
    assert model.predict(TABLE.assign(c=1.0)).shape == (2, 2)
