"""Losses and metrics whose arguments are named in the other order."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import Identity
from sklearn.metrics import r2_score

import fitkit as fk

DATA = ([1.0, 1.0], [4.0, 4.0])


def relative(y_true, y_pred, power=1):
    return (abs(y_true - y_pred) / y_true) ** power


class Relative:
    def __call__(self, labels, logits):
        return relative(labels, logits)


def evaluate(**options):
    return fk.compile(Identity(), **{"loss": "mse", **options}).evaluate(DATA)


@pytest.mark.parametrize(
    "function",
    [
        relative,
        functools.partial(relative, power=2),
        jax.jit(relative),
        Relative(),
        lambda y, y_hat: y - y_hat,
        lambda yTrue, z: yTrue - z,
        lambda true_scores, predicted_labels: jnp.maximum(true_scores - predicted_labels, 0),
    ],
)
@pytest.mark.parametrize("role", ["loss", "metrics"])
def test_names_that_show_the_other_order_are_told(function, role):
    with pytest.raises(fk.FitWarning, match=r"fitkit passes \(outputs, targets\).*argument_order"):
        evaluate(**{role: function})


def test_a_numpy_metric_is_told_of_its_own_order():
    with pytest.raises(fk.FitWarning, match=r"passes \(targets, predictions\), so targets gets the model's"):
        evaluate(metrics=[fk.metrics.from_numpy(lambda preds, targets: r2_score(targets, preds))])


def test_predictions_tell_of_the_order_too():
    with pytest.raises(fk.FitWarning, match=r"'relative' takes \(y_true, y_pred\)"):
        fk.Predictions(DATA[0], targets=DATA[1], task="regression").score(relative)


def test_the_fix_that_the_warning_gives_works():
    assert evaluate(loss=lambda y_pred, y_true: relative(y_true, y_pred))["loss"] == 0.75


def test_an_allowed_function_is_called_as_any_other():
    assert evaluate(loss=relative, allow="argument_order")["loss"] == 3


def huber(y_true, y_pred):
    error = y_true - y_pred
    return jnp.where(abs(error) < 1, 0.5 * error * error, abs(error) - 0.5)


def test_right_names_and_functions_for_which_the_order_makes_no_difference_are_silent():
    functions = [
        huber,
        lambda y_true, y_pred: jnp.mean(jnp.square(jnp.log1p(y_true) - jnp.log1p(y_pred))),
        lambda y, t: y - t,
        lambda y, target: y - target,
        lambda embeddings, scores: embeddings - scores,
        lambda label_logits, y: label_logits - y,
        optax.sigmoid_binary_cross_entropy,
    ]
    metrics = [fk.metrics.from_rows(function, f"metric_{number}") for number, function in enumerate(functions)]
    assert evaluate(metrics=[*metrics, fk.metrics.from_numpy(r2_score)])["metric_0"] == 2.5
