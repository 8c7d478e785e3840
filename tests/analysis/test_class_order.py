"""Predictions whose classes or columns are not in sorted order, or some of whose labels are ignored."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import fitkit as fk

LOGITS = np.array([-2.0, -1.0, 1.0, 2.0])
FRAUD = fk.Predictions(LOGITS, targets=["ok", "ok", "fraud", "fraud"], classes=["ok", "fraud"])


def test_the_columns_of_probabilities_name_the_classes():
    preds = pd.DataFrame({"low": [0.9, 0.2], "high": [0.1, 0.8]})
    assert fk.Predictions(preds=preds, targets=["low", "high"]).decoded.tolist() == ["low", "high"]
    assert fk.Predictions(preds=preds, classes=["high", "low"]).decoded.tolist() == ["low", "high"]


def test_targets_are_matched_to_the_outputs_by_column_name():
    outputs = pd.DataFrame({"a": [1.5, 2.5], "b": [3.5, 4.5]})
    targets = outputs[["b", "a"]]
    assert fk.Predictions(outputs, targets=targets).targets.tolist() == outputs.to_numpy().tolist()
    assert fk.Predictions(outputs).with_targets(targets).targets.tolist() == outputs.to_numpy().tolist()


def test_scikit_learn_scores_the_class_that_the_probabilities_are_for():
    assert FRAUD.score(fk.metrics.from_numpy(roc_auc_score, on="preds")) == 1
    expected = np.log1p(np.exp(-abs(LOGITS))).mean()
    assert FRAUD.score(fk.metrics.from_numpy(log_loss, on="preds")) == pytest.approx(expected)


def test_a_wrapper_of_scikit_learn_is_told_unless_it_names_a_class():
    with pytest.warns(fk.FitWarning, match="sorted labels"):
        FRAUD.score(fk.metrics.from_numpy(lambda y, p: roc_auc_score(y, p), on="preds"))
    assert FRAUD.score(fk.metrics.from_numpy(lambda y, p: roc_auc_score(y == "fraud", p), on="preds")) == 1


def test_each_label_is_scored_on_the_rows_that_do_not_ignore_it():
    generator = np.random.default_rng(0)
    logits, targets = generator.normal(size=(30, 2)), generator.integers(-1, 2, (30, 2))
    predictions = fk.Predictions(logits, targets=targets, task="multilabel", classes=["a", "b"], ignore_index=-1)
    known = [(y[y >= 0], scores[y >= 0]) for y, scores in zip(targets.T, logits.T, strict=True)]
    f1 = [f1_score(y, scores > 0) for y, scores in known]
    assert {name: row["f1"] for name, row in predictions.report().items()} == pytest.approx({"a": f1[0], "b": f1[1]})
    assert predictions.score("f1") == pytest.approx(np.mean(f1))
    assert predictions.score("auroc") == pytest.approx(np.mean([roc_auc_score(*pair) for pair in known]))


def test_a_temperature_gives_no_loss_to_an_ignored_row():
    predictions = fk.Predictions(np.eye(2) * 3, targets=[0, -1], losses=[0.1, 0.0], ignore_index=-1)
    assert predictions.with_temperature(2).losses is None
