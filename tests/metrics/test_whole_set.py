"""Metrics that see every row at once, on the host."""

import numpy as np
import pytest
from helpers import Identity, quiet
from sklearn import metrics as sk

import fitkit as fk

LOGITS = np.eye(2)[[0, 1, 1, 0]]
LABELS = ["cat", "dog", "cat", "cat"]
WEIGHTS = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def history():
    metrics = [
        fk.metrics.from_numpy(sk.cohen_kappa_score, name="kappa"),
        fk.metrics.from_numpy(sk.log_loss, on="preds"),
        "auroc",
    ]
    data = fk.Dataset(LOGITS, LABELS, weights=WEIGHTS)
    model = fk.compile(Identity(), loss="cross_entropy", metrics=metrics)
    return quiet(model, data, data).fit(1).history


def test_whole_set_metrics_skip_the_training_set(history):
    assert list(history) == ["loss", "val_loss", "val_kappa", "val_log_loss", "val_auroc", "lr"]


def test_from_numpy_gets_the_users_labels_with_their_weights(history):
    expected = sk.cohen_kappa_score(LABELS, ["cat", "dog", "dog", "cat"], sample_weight=WEIGHTS)
    assert history["val_kappa"] == pytest.approx([expected])


def test_from_numpy_on_preds_gets_probabilities(history):
    assert history["val_log_loss"] == pytest.approx(history["val_loss"])


def test_from_numpy_refuses_row_weights_that_its_function_cannot_take():
    model = fk.compile(Identity(), loss="cross_entropy", metrics=[fk.metrics.from_numpy(lambda targets, labels: 0)])
    with pytest.raises(fk.DataError, match="sample_weight"):
        model.evaluate(fk.Dataset(LOGITS, LABELS, weights=WEIGHTS), batch_size=4)
