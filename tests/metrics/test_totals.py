"""How the steps' sums become the scores of a pass."""

import numpy as np
import pytest
from helpers import Identity, quiet

import fitkit as fk


@pytest.mark.parametrize(
    ("loss", "name", "outputs", "y"),
    [
        ("binary_cross_entropy", "precision", [-1.0, -1, -1], [0, 1, 1]),
        ("binary_cross_entropy", "matthews", [1.0, 1, 1], [0, 1, 1]),
        ("binary_cross_entropy", "auroc", [1.0, 2, 3], [1, 1, 1]),
        ("binary_cross_entropy", "average_precision", [1.0, 2, 3], [0, 0, 0]),
        ("mse", "r2", [1.0, 2, 3], [0.1, 0.1, 0.1]),
        ("mse", "pearson", [0.7, 0.7, 0.7], [1, 2, 3]),
        ("mse", "mape", [1.0, 2, 3], [0, 1, 2]),
    ],
)
def test_an_undefined_score_is_reported_once_as_missing(loss, name, outputs, y):
    trainer = quiet(fk.compile(Identity(), loss=loss, metrics=[name]), (outputs, y), (outputs, y), batch_size=1)
    with pytest.warns(fk.FitWarning, match=name) as caught:
        result = trainer.fit_with_early_stopping(3, monitor=f"val_{name}")
    assert len(caught) == 1
    assert result.best_epoch is None
    assert np.isnan(result.history[f"val_{name}"]).all()


def test_outputs_of_nan_are_not_right_answers():
    model = fk.compile(Identity(np.nan), loss="cross_entropy")
    with pytest.warns(fk.FitWarning, match="loss"):
        assert np.isnan(model.evaluate((np.zeros((2, 3)), [0, 0]))["accuracy"])


def test_scores_do_not_depend_on_steps_per_call():
    x = np.random.default_rng(0).normal(size=(2, 90)) + 100
    model = fk.compile(Identity(), loss="mse", metrics=["r2", "pearson", "rmse"])
    one_by_one = quiet(model, tuple(x), batch_size=4, steps_per_call=1).fit(1).history
    five_at_once = quiet(model, tuple(x), batch_size=4, steps_per_call=5).fit(1).history
    assert one_by_one == five_at_once
