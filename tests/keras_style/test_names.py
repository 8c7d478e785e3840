"""Keras's names for losses, metrics and optimizers, against Keras itself."""

import re

import jax
import keras
import numpy as np
import pytest
from flax import nnx
from helpers import Identity, warnings_before_step_1

import fitkit as fk
from fitkit.losses.names import resolve_loss
from fitkit.metrics.keras_names import KERAS_METRICS

GENERATOR = np.random.default_rng(0)
LOGITS = GENERATOR.normal(size=(24, 7)).astype(np.float32)
LABELS = GENERATOR.integers(0, 7, 24)
ONE_HOT = np.eye(7, dtype=np.float32)[LABELS]
ANSWERS = GENERATOR.integers(0, 2, (24, 7)).astype(np.float32)


def ending_in(activation):
    return nnx.Sequential(Identity(), activation)


@pytest.mark.parametrize(
    ("name", "activation", "y"),
    [
        ("categorical_crossentropy", nnx.softmax, ONE_HOT),
        ("sparse_categorical_crossentropy", nnx.sigmoid, LABELS),
        ("binary_crossentropy", nnx.sigmoid, ANSWERS),
    ],
)
def test_a_cross_entropy_of_probabilities_has_the_value_that_keras_gives(name, activation, y):
    expected = float(np.mean(keras.losses.get(name)(y, activation(LOGITS))))
    assert fk.compile(ending_in(activation), loss=name).evaluate(LOGITS, y)["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_predictions_are_the_same_with_and_without_the_last_sigmoid():
    x, y = LOGITS[:, :1], ANSWERS[:, 0]
    squashed = fk.compile(ending_in(nnx.sigmoid), loss="binary_crossentropy", metrics=["acc", "AUC"])
    plain = fk.compile(Identity(), loss="binary_crossentropy", metrics=["acc", "AUC"])
    without_targets = squashed.get_preds(x)
    expected = plain.get_preds((x, y))
    np.testing.assert_allclose(without_targets.preds, expected.preds, 1e-5)
    np.testing.assert_array_equal(without_targets.decoded, expected.decoded)
    scores = {name: without_targets.with_targets(y).score(name) for name in ("acc", "AUC")}
    assert scores == {name: expected.score(name) for name in scores}
    with jax.disable_jit():
        assert dict(squashed.evaluate(x, y)) == pytest.approx({"loss": expected.score("loss"), **scores}, 1e-5)


@pytest.mark.parametrize(
    ("activation", "width", "finding"),
    [(nnx.softmax, 1, "softmax over one value"), (nnx.relu, 2, "ends in a ReLU"), (nnx.hard_sigmoid, 2, "ends in a")],
)
def test_an_ending_that_cannot_be_undone_is_still_told(activation, width, finding):
    model = fk.compile(ending_in(activation), loss="binary_crossentropy")
    assert finding in warnings_before_step_1(model, (LOGITS[:, :width], ANSWERS[:, :width]))[0]


@pytest.mark.slow
def test_test_time_augmentation_averages_probabilities_once():
    def predictions(module):
        model = fk.compile(module, loss="categorical_crossentropy", augment=fk.augment.noise(0.5))
        return model.get_preds(LOGITS, tta=2).preds

    np.testing.assert_allclose(predictions(ending_in(nnx.softmax)), predictions(Identity()), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean_squared_error", "MAE", "Huber", "binary_focal_crossentropy"])
def test_each_other_loss_has_the_value_that_keras_gives(name):
    outputs = nnx.sigmoid(LOGITS) if "crossentropy" in name else LOGITS
    expected = float(np.mean(keras.losses.get(name)(ANSWERS, outputs)))
    assert float(resolve_loss(name)(LOGITS, ANSWERS).mean()) == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in KERAS_METRICS if name != "acc"])
def test_each_metric_has_the_value_that_keras_gives(name):
    words = name.lower()
    if "categorical" in words:
        task, outputs, y = "multiclass", nnx.softmax(LOGITS), LABELS if "sparse" in words else ONE_HOT
    elif "binary" in words:
        task, outputs, y = "multilabel", nnx.sigmoid(LOGITS), ANSWERS
    elif words in ("auc", "precision", "recall"):
        task, outputs, y = "binary", nnx.sigmoid(LOGITS[:, :1]), ANSWERS[:, :1]
    else:
        task, outputs, y = "regression", LOGITS, ANSWERS
    ours = fk.Predictions(preds=np.asarray(outputs), targets=y, task=task).score(name)
    tolerance = 0.01 if words == "auc" else 1e-5  # Keras's curve has 200 thresholds.
    assert ours == pytest.approx(float(keras.metrics.get(name)(y, outputs)), abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "RMSprop", "Adagrad"])
def test_two_fits_of_a_softmax_model_end_with_the_weights_that_keras_reaches(optimizer):
    theirs, net = (keras.Sequential([keras.Input((7,)), keras.layers.Dense(7, "softmax")]) for _ in range(2))
    for each in (theirs, net):
        each.set_weights([LOGITS[:7] / 4, np.zeros(7)])
    settings = {"learning_rate": 0.01} | ({"epsilon": 1e-8} if optimizer == "RMSprop" else {})  # That is Optax's.
    their_optimizer = keras.optimizers.get({"class_name": optimizer, "config": settings})
    theirs.compile(their_optimizer, "categorical_crossentropy", metrics=["acc"])
    ours = fk.compile(net, optimizer=optimizer, lr=0.01, loss="categorical_crossentropy", metrics=["acc"])
    for _ in range(2):
        expected, history = (
            model.fit(LOGITS, ONE_HOT, epochs=2, validation_split=0.3, shuffle=False, verbose=0).history
            for model in (theirs, ours)
        )
        np.testing.assert_allclose([history[key] for key in expected], list(expected.values()), 1e-3)
    np.testing.assert_allclose(net.get_weights()[0], theirs.get_weights()[0], atol=1e-3)


MISTAKES = {
    'metrics=["AUC"]': lambda: {"metrics": [keras.metrics.AUC()]},
    "a fraction and not a percentage": lambda: {"metrics": ["mean_absolute_percentage_error"]},
    'optimizer="rmsprop", lr=': lambda: {"optimizer": keras.optimizers.RMSprop()},
    'loss="BinaryCrossentropy"': lambda: {"loss": keras.losses.BinaryCrossentropy(from_logits=True)},
    'loss="categorical_crossentropy"': lambda: {"loss": keras.losses.categorical_crossentropy},
    "nearest first: 'categorical_crossentropy'": lambda: {"loss": "categorical_cross_entropy"},
}


@pytest.mark.parametrize("advice", MISTAKES)
def test_what_cannot_be_taken_from_keras_is_told_what_to_write(advice):
    options = {"loss": "binary_crossentropy", **MISTAKES[advice]()}
    with pytest.raises((TypeError, ValueError), match=re.escape(advice)):
        fk.compile(Identity(), **options)


def test_a_callback_of_keras_is_told_its_equal():
    with pytest.raises(TypeError, match=re.escape("Write fk.callbacks.EarlyStopping(")):
        fk.compile(Identity(), loss="mse").fit(LOGITS, LOGITS, callbacks=[keras.callbacks.EarlyStopping()])
