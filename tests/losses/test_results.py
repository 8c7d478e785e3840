"""`Weighted`, and built-in losses that are called as functions."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Identity, Level, quiet
from sklearn.metrics import log_loss

import fitkit as fk
from fitkit.losses import CrossEntropy, Huber, Weighted

VALUES = np.arange(10, dtype=np.float32).reshape(5, 2) / 4
MASK = np.array([[1, 1], [0, 0], [1, 0], [0, 1], [1, 1]], np.float32)


def test_weighted_is_exact_over_a_set_with_terms_and_row_weights():
    def loss(outputs, mask):
        return Weighted(jnp.where(mask, outputs, jnp.nan), mask), {"all": outputs}

    weights = np.arange(1.0, 6)
    scores = fk.compile(Identity(), loss=loss).evaluate(fk.Dataset(VALUES, MASK, weights=weights), batch_size=2)
    assert scores["loss"] == pytest.approx(np.average(VALUES, weights=MASK * weights[:, None]))
    assert scores["all"] == pytest.approx(np.average(VALUES.mean(1), weights=weights))


def test_weights_that_depend_on_the_outputs_are_exact_under_accumulation():
    model = fk.compile(
        Level(1.0),
        forward=lambda module, x, train: module(x)[:, None] * x,
        loss=lambda outputs, _: Weighted(outputs, outputs > 0.6),
        optimizer="sgd",
        lr=1.0,
        accumulate=3,
    )
    quiet(model, fk.Dataset(VALUES), batch_size=2).fit(1)
    assert model.module.weight[...] == pytest.approx(1 - VALUES[VALUES > 0.6].mean())


def test_a_negative_weight_makes_the_loss_nan():
    model = fk.compile(Identity(), loss=lambda outputs, weights: Weighted(outputs, weights))
    with pytest.warns(fk.FitWarning, match="is nan"):
        assert np.isnan(model.evaluate((VALUES, MASK - 0.5))["loss"])


def test_a_called_loss_gives_a_value_for_each_position():
    labels = np.array([0, 1, 1, 0, 1])
    probabilities = np.exp(VALUES) / np.exp(VALUES).sum(1, keepdims=True)
    assert CrossEntropy()(VALUES, labels).mean() == pytest.approx(log_loss(labels, probabilities))
    assert CrossEntropy(ignore_index=0)(VALUES[None], labels[None])[0].astype(bool).tolist() == list(labels == 1)
    assert Huber()(np.array([[0.5, 3.0]]), np.zeros((1, 2))).tolist() == [[0.125, 2.5]]
    values, weights = CrossEntropy(class_weight=[1, 3]).weighted(VALUES, labels)
    expected = log_loss(labels, probabilities, sample_weight=1 + 2 * labels)
    assert np.average(values, weights=weights) == pytest.approx(expected)
    with pytest.raises(fk.ShapeError, match="needs class labels of shape"):
        CrossEntropy()(VALUES, labels[:3])
