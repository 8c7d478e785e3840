"""Losses with settings, such as ignored positions and class weights, against independently computed values."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Identity, quiet
from scipy.special import expit, log_softmax
from sklearn import metrics as sk

import fitkit as fk

LN3 = np.log(3)


@pytest.mark.parametrize("batch_size", [2, 3, 9])
def test_ignored_positions_count_nowhere(batch_size):
    generator = np.random.default_rng(0)
    logits, y, w = generator.normal(size=(9, 5, 3)), generator.integers(0, 3, (9, 5)), generator.random(9)
    y[generator.random(y.shape) < 0.4] = y[:2] = -1
    real, data = y >= 0, fk.Dataset(logits, y, weights=w)
    kappa, weights = fk.metrics.from_numpy(sk.cohen_kappa_score, "kappa"), np.repeat(w, 5)[real.ravel()]
    model = fk.compile(Identity(), loss=fk.losses.CrossEntropy(ignore_index=-1), metrics=["f1", "perplexity", kappa])
    history = quiet(model, data, data, batch_size=batch_size, shuffle=False).fit(1).history
    truth, guess = y[real], logits[real].argmax(1)
    loss = np.average(-log_softmax(logits[real], 1)[np.arange(len(truth)), truth], weights=weights)
    f1 = sk.f1_score(truth, guess, average="macro", sample_weight=weights)
    expected = {"loss": loss, "val_loss": loss, "f1": f1, "val_perplexity": np.exp(loss)}
    expected["val_kappa"] = sk.cohen_kappa_score(truth, guess, sample_weight=weights)
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, 1e-5)
    predictions = model.get_preds(data)
    assert [predictions.score("loss"), predictions.score("f1")] == pytest.approx([loss, f1], 1e-5)
    np.testing.assert_allclose(predictions.confusion_matrix(), sk.confusion_matrix(truth, guess, sample_weight=weights))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "expected"),
    [
        (fk.losses.CrossEntropy(ignore_index=-1), [[0, LN3]] * 2, [0, -1], np.log(4)),
        (fk.losses.CrossEntropy(ignore_index=255), [[0, LN3]] * 2, np.uint8([0, 255]), np.log(4)),
        (fk.losses.CrossEntropy(label_smoothing=0.2), [[0, LN3]], [1], 0.1 * np.log(4) + 0.9 * np.log(4 / 3)),
        (fk.losses.CrossEntropy(class_weight=[3, 1]), [[0, LN3]] * 2, [0, 1], (3 * np.log(4) + np.log(4 / 3)) / 4),
        (fk.losses.Focal(2), [[0, LN3]], [0], 0.75**2 * np.log(4)),
        (fk.losses.BinaryFocal(2, alpha=0.25), [LN3], [0], 0.75 * 0.75**2 * np.log(4)),
        (fk.losses.BinaryCrossEntropy(pos_weight=[2, 5]), [[LN3, LN3]], [[1, 0]], np.log(4 / 3) + np.log(4) / 2),
        (fk.losses.BinaryCrossEntropy(ignore_index=-1), [[[1.0], [9]]], [[1, -1]], -np.log(expit(1))),
        (fk.losses.Huber(2), [5.0], [0], 8),
    ],
    ids=str,
)
def test_losses_with_settings_by_hand(loss, outputs, y, expected):
    assert fk.compile(Identity(), loss=loss).evaluate((outputs, y))["loss"] == pytest.approx(expected, 1e-5)


def test_a_class_weight_that_matches_no_class_is_refused():
    with pytest.raises(fk.DataError, match="class_weight names 5"):
        fk.compile(Identity(), loss=fk.losses.CrossEntropy(class_weight={5: 2})).evaluate((jnp.eye(2), [0, 1]))
