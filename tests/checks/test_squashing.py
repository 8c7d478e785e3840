import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Identity, blobs, warnings_before_step_1
from sklearn import metrics

import fitkit as fk

X, Y = blobs(8)
BINARY = (X, (Y > 0).astype(np.float32))


def ending_in(activation, outputs):
    return nnx.Sequential(nnx.Linear(4, outputs, rngs=nnx.Rngs(0)), activation)


def on_probabilities(p, y):
    return -y * jnp.log(p + 1e-7) - (1 - y) * jnp.log(1 - p + 1e-7)


def by_hand_on_logits(o, y):
    return jnp.maximum(o, 0) - o * y + jnp.log1p(jnp.exp(-abs(o)))


SIGMOIDS = {
    "plain": nnx.sigmoid,
    "squeezed": lambda h: nnx.sigmoid(h)[:, 0],
    "by hand": lambda h: 1 / (1 + jnp.exp(-h)),
    "clipped": lambda h: jnp.clip(nnx.sigmoid(h), 1e-7, 1 - 1e-7),
    "a mean of two": lambda h: (nnx.sigmoid(h) + nnx.sigmoid(2 * h)) / 2,
    "in a branch": lambda h: jax.lax.cond(h.size > 0, nnx.sigmoid, lambda h: nnx.sigmoid(-h), h),
}
LOGITS = {
    "silu": nnx.silu,
    "a soft cap": lambda h: 30 * jnp.tanh(h / 30),
    "a gate": lambda h: h * nnx.softmax(h),
    "scaled and shifted": lambda h: 10 * nnx.sigmoid(h) - 5,
    "leaky": nnx.leaky_relu,
}


def test_a_sigmoid_before_binary_cross_entropy_is_told():
    model = fk.compile(nnx.Sequential(Identity(), nnx.sigmoid), loss="binary_cross_entropy")
    with pytest.warns(fk.FitWarning, match=r"ends in a sigmoid.*takes logits.*Remove the last sigmoid"):
        scores = model.evaluate(([-9.0, 9.0], [0, 1]))
    assert scores["loss"] == pytest.approx(0.503, abs=1e-3)


def test_the_warning_points_at_the_users_line():
    with pytest.warns(fk.FitWarning) as given:
        fk.compile(nnx.Sequential(Identity(), nnx.sigmoid), loss="binary_cross_entropy").evaluate(([-9.0, 9.0], [0, 1]))
    assert given[0].filename == __file__


@pytest.mark.parametrize("name", SIGMOIDS)
def test_a_sigmoid_is_found_however_it_is_written(name):
    (message,) = warnings_before_step_1(fk.compile(ending_in(SIGMOIDS[name], 1), loss="binary_cross_entropy"), BINARY)
    assert "ends in a sigmoid" in message


@pytest.mark.parametrize("activation", [nnx.relu, nnx.log_sigmoid, nnx.softplus])
def test_a_binary_logit_that_cannot_change_its_sign_is_told(activation):
    (message,) = warnings_before_step_1(fk.compile(ending_in(activation, 1), loss="binary_cross_entropy"), BINARY)
    assert f"ends in a {activation.__name__}" in message.lower()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "loss",
    [
        "cross_entropy",
        "focal",
        optax.softmax_cross_entropy_with_integer_labels,
        lambda o, y: -(nnx.log_softmax(o / 2) * nnx.one_hot(y, 3)).sum(-1),
    ],
)
def test_a_softmax_before_any_loss_on_logits_is_told(loss, precision):
    (message,) = warnings_before_step_1(fk.compile(ending_in(nnx.softmax, 3), loss=loss, precision=precision), (X, Y))
    assert "ends in a softmax" in message


@pytest.mark.parametrize("loss", [optax.sigmoid_binary_cross_entropy, by_hand_on_logits])
def test_a_sigmoid_before_a_users_loss_on_logits_is_told(loss):
    (message,) = warnings_before_step_1(fk.compile(ending_in(nnx.sigmoid, 1), loss=loss), BINARY)
    assert "ends in a sigmoid" in message


def test_only_the_squashed_one_of_several_outputs_is_named():
    module = ending_in(lambda h: {"a": h, "b": nnx.softmax(h)}, 3)
    (message,) = warnings_before_step_1(fk.compile(module, loss=dict.fromkeys("ab", "cross_entropy")), (X, Y))
    assert message.startswith("The model's output 'b' ends in a softmax")


@pytest.mark.parametrize("activation", [*LOGITS.values(), nnx.log_softmax], ids=[*LOGITS, "log_softmax"])
def test_logits_are_not_warned_of(activation):
    assert warnings_before_step_1(fk.compile(ending_in(activation, 3), loss="cross_entropy"), (X, Y)) == []


@pytest.mark.parametrize(
    "loss", ["mse", on_probabilities, lambda p, y: jnp.exp(-p) * y, lambda p, y: 1 - jnp.exp(-abs(p - y))]
)
def test_a_sigmoid_before_a_loss_on_probabilities_is_not_warned_of(loss):
    assert warnings_before_step_1(fk.compile(ending_in(nnx.sigmoid, 1), loss=loss), BINARY) == []


def test_class_metrics_read_probabilities_as_probabilities():
    raw = fk.metrics.from_numpy(lambda y, outputs: outputs.max(), "most", on="outputs")
    log_loss = fk.metrics.from_numpy(metrics.log_loss, on="preds")
    module = nnx.Sequential(Identity(), nnx.sigmoid)
    model = fk.compile(module, loss=on_probabilities, metrics=["accuracy", raw, log_loss])
    scores = model.evaluate(([-2.0, 2.0, -1.0, 1.0], [0, 1, 0, 0]))
    assert scores["accuracy"] == 0.75
    assert scores["most"] == pytest.approx(1 / (1 + np.exp(-2)))
    assert scores["log_loss"] == pytest.approx(scores["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "activation",
    [
        nnx.hard_sigmoid,
        jnp.tanh,
        jnp.exp,
        lambda h: 0.5 * jnp.tanh(h) + 0.5,
        lambda h: 1 - nnx.sigmoid(h),
        lambda h: jnp.maximum(h, 0),
    ],
)
def test_a_binary_output_with_too_narrow_a_range_for_a_logit_is_told(activation):
    (message,) = warnings_before_step_1(fk.compile(ending_in(activation, 1), loss="binary_cross_entropy"), BINARY)
    assert "takes logits" in message


@pytest.mark.parametrize("activation", [lambda h: jnp.exp(nnx.log_softmax(h)), lambda h: nnx.softmax(h, where=h > -9)])
def test_a_softmax_is_found_however_it_is_written(activation):
    (message,) = warnings_before_step_1(fk.compile(ending_in(activation, 3), loss="cross_entropy"), (X, Y))
    assert "takes logits" in message


def test_a_softmax_over_one_value_is_told_under_any_loss():
    (message,) = warnings_before_step_1(fk.compile(ending_in(nnx.softmax, 1), loss=on_probabilities), BINARY)
    assert "always 1" in message


def test_a_sigmoid_before_a_loss_on_the_margin_is_told():
    model = fk.compile(ending_in(nnx.sigmoid, 1), loss=lambda o, y: jnp.logaddexp(0, -(2 * y - 1) * o))
    (message,) = warnings_before_step_1(model, BINARY)
    assert "ends in a sigmoid" in message
