"""Data on a scale that the model is not made for is told, and data that the model rescales is not."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import hook, quiet, warnings_before_step_1

import fitkit as fk

RNGS = nnx.Rngs(0)
UNIT = np.random.default_rng(0).uniform(size=(32, 64)).astype(np.float32)
PIXELS = (255 * UNIT).astype(np.uint8)
Y = UNIT[:, :1]
ONE_LARGE_COLUMN = UNIT * np.r_[1e5, np.ones(63)]


def dense(inputs=64, outputs=1, **options):
    return nnx.Linear(inputs, outputs, rngs=RNGS, **options)


def start_fit(layers, train, valid=None):
    """Make the checks before step 1, and stop."""
    model = fk.compile(nnx.Sequential(*layers), loss="mse")
    quiet(model, train, valid).fit(1, callbacks=[hook(on_fit_begin=lambda run: run.stop())])
    return model


@pytest.mark.parametrize(
    ("layers", "data", "message"),
    [
        ([dense()], (PIXELS, Y), "x has values from 0 to 254.*by 255"),
        ([dense()], fk.Stream([(PIXELS, Y)]), "by 255"),
        ([dense()], fk.Dataset.from_source(list(zip(PIXELS, Y, strict=True))), "by 255"),
        ([dense()], (ONE_LARGE_COLUMN, Y), "each column"),
        ([dense()], (UNIT * 1e-6, Y), "each column"),
        ([dense(64, 2), nnx.LayerNorm(2, rngs=RNGS), dense(2)], (ONE_LARGE_COLUMN, Y), "each column"),
        ([dense()], (UNIT, Y * 1e6), "y has values.*Standardize the targets"),
        ([dense()], (UNIT * 1e6, Y * 1e6), "x has values.* and y has values"),
    ],
)
def test_training_data_far_from_unit_scale_is_told(layers, data, message):
    with pytest.raises(fk.FitWarning, match=message):
        quiet(fk.compile(nnx.Sequential(*layers), loss="mse"), data).fit(1)


@pytest.mark.parametrize(
    ("layers", "x", "y", "options"),
    [
        ([dense()], UNIT * 90, Y * 90, {}),
        ([lambda x: x / 255, dense()], PIXELS, Y, {}),
        ([lambda x: (x - UNIT[0]) / UNIT[1], dense()], UNIT * 1e5, Y, {}),
        ([jnp.log1p, dense()], UNIT * 1e5, Y, {}),
        ([nnx.BatchNorm(64, rngs=RNGS), dense()], UNIT * 1e5, Y, {}),
        ([nnx.LayerNorm(64, rngs=RNGS), dense()], UNIT * 1e5, Y, {}),
        ([dense(64, 2), nnx.BatchNorm(2, rngs=RNGS), dense(2)], PIXELS, Y, {}),
        ([lambda x: x[:, 1:], dense(63)], ONE_LARGE_COLUMN, Y, {}),
        ([dense(kernel_init=nnx.initializers.constant(1e-6))], UNIT * 1e5, Y, {}),
        ([nnx.Embed(5000, 1, rngs=RNGS), lambda x: x[..., 0], dense()], (UNIT * 5000).astype(int), Y, {}),
        ([dense(), lambda y: y * 1e5], UNIT, Y * 1e5, {}),
        ([dense(), jnp.exp], UNIT, Y * 1e5, {}),
        ([dense(bias_init=nnx.initializers.constant(1e5))], UNIT, Y + 1e5, {}),
        ([dense()], UNIT, Y * 1e5, {"loss": lambda outputs, y: (outputs - jnp.log(y)) ** 2}),
        ([dense()], UNIT, Y * 1e5, {"optimizer": "sgd"}),
        ([dense(64, 1000)], UNIT, np.arange(968, 1000), {"loss": "cross_entropy"}),
        ([dense()], PIXELS, Y, {"allow": "data_scale"}),
    ],
)
def test_data_that_suits_the_model_is_not_told(layers, x, y, options):
    model = fk.compile(nnx.Sequential(*layers), **{"loss": "mse", **options})
    assert warnings_before_step_1(model, (x, y)) == []


@pytest.mark.parametrize(
    ("layers", "train", "valid", "name"),
    [
        ([dense()], (UNIT, Y), (PIXELS, Y), "x"),
        ([lambda x: x / 255, dense()], (PIXELS, Y), (UNIT, Y), "x"),
        ([nnx.BatchNorm(64, rngs=RNGS), dense()], (UNIT, Y), (PIXELS, Y), "x"),
        ([dense()], (UNIT, Y), (UNIT, Y * 1000), "y"),
    ],
)
def test_validation_data_on_another_scale_is_told(layers, train, valid, name):
    with pytest.raises(fk.FitWarning, match=f"validation data, {name} has values .* was trained on values"):
        quiet(fk.compile(nnx.Sequential(*layers), loss="mse"), train, valid).fit(1)


@pytest.mark.parametrize(
    ("layers", "train", "valid"),
    [
        ([dense()], UNIT, 3 * UNIT),
        ([nnx.LayerNorm(64, rngs=RNGS), dense()], UNIT, PIXELS),
        ([nnx.Embed(256, 1, rngs=RNGS), lambda x: x[..., 0], dense()], PIXELS, PIXELS % 2),
        ([lambda x: nnx.one_hot(x, 256)[..., 0], dense()], PIXELS, PIXELS % 2),
    ],
)
def test_validation_data_whose_scale_does_not_matter_is_not_told(layers, train, valid):
    start_fit(layers, (train, Y), (valid, Y))


def test_pixels_to_predict_from_after_training_on_0_to_1_are_told_once():
    model = start_fit([dense()], (UNIT, Y))
    with pytest.warns(fk.FitWarning, match="from 0 to 254, but the model was trained on values from .* to 1") as caught:
        model.predict(PIXELS)
        model.predict(PIXELS)
    assert len(caught) == 1


def test_a_saved_model_keeps_the_scale_of_its_training_data(tmp_path):
    start_fit([dense()], (UNIT, Y)).save(tmp_path / "model.safetensors")
    loaded = fk.compile(nnx.Sequential(dense()), loss="mse")
    loaded.load(tmp_path / "model.safetensors")
    with pytest.raises(fk.FitWarning, match="was trained on values"):
        loaded.predict(PIXELS)


def test_the_first_batch_of_a_sorted_stream_is_not_taken_for_its_scale():
    x = np.linspace(0, 1, 640)[:, None]
    start_fit([dense(1)], fk.Stream([(part, part) for part in np.split(x, 20)]), (x[-32:], x[-32:]))
