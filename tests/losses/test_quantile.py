"""The quantile loss, and what metrics and predictions make of several quantiles."""

import jax
import numpy as np
import pytest
from helpers import Identity, Level, quiet
from sklearn.metrics import mean_pinball_loss, median_absolute_error

import fitkit as fk
from fitkit.losses import Quantile

LEVELS = [0.1, 0.5, 0.8]
OUTPUTS = np.sort(np.random.default_rng(0).normal(size=(12, 4, 3)), axis=-1).astype(np.float32)
TARGETS = np.random.default_rng(1).normal(size=(12, 4, 1)).astype(np.float32)


def pinball(levels, **options):
    losses = [
        mean_pinball_loss(TARGETS[..., 0], OUTPUTS[..., place], alpha=level, **options)
        for place, level in enumerate(levels)
    ]
    return np.mean(losses)


def covered(outputs, targets):
    return (outputs[..., :1] <= targets) & (targets <= outputs[..., -1:])


@pytest.mark.parametrize("quantiles", [0.9, [0.9]])
def test_one_quantile_equals_the_pinball_loss_of_scikit_learn(quantiles):
    assert Quantile(quantiles)(OUTPUTS[..., 0], TARGETS).mean() == pytest.approx(pinball([0.9]), rel=1e-5)


def test_several_quantiles_give_the_weighted_mean_of_their_pinball_losses():
    weights = np.arange(12.0)
    scores = fk.compile(Identity(), loss=Quantile(LEVELS)).evaluate(fk.Dataset(OUTPUTS, TARGETS, weights=weights))
    assert scores["loss"] == pytest.approx(pinball(LEVELS, sample_weight=weights), rel=1e-5)


def test_an_exact_fit_has_no_gradient():
    gradient = jax.grad(lambda outputs: Quantile(0.75)(outputs, np.ones(3)).sum())(np.array([0.0, 1, 2]))
    assert gradient.tolist() == [-0.75, 0, 0.25]


def test_a_constant_learns_the_quantile_of_its_targets():
    level = Level()
    data = (np.zeros(101), np.linspace(0, 1, 101))
    quiet(fk.compile(level, loss=Quantile(0.8), optimizer="sgd", lr=0.3), data, batch_size=101).fit(60)
    assert level.weight[...] == pytest.approx(0.8, abs=0.011)


def test_built_in_metrics_get_the_median_and_functions_get_every_quantile():
    typical_error = fk.metrics.from_numpy(median_absolute_error)
    model = fk.compile(Identity(), loss=Quantile(LEVELS), metrics=["mae", covered, typical_error])
    scores = model.evaluate((OUTPUTS, TARGETS))
    predictions = model.get_preds((OUTPUTS, TARGETS))
    assert predictions.decoded.tolist() == OUTPUTS[..., 1:2].tolist()
    assert predictions.preds.shape == OUTPUTS.shape
    errors = abs(OUTPUTS[..., 1] - TARGETS[..., 0])
    expected = [
        ("mae", "mae", errors.mean()),
        ("covered", covered, covered(OUTPUTS, TARGETS).mean()),
        ("median_absolute_error", typical_error, np.median(errors, axis=0).mean()),
    ]
    for name, metric, value in expected:
        assert scores[name] == pytest.approx(value, rel=1e-5)
        assert predictions.score(metric) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(("levels", "median"), [([0.25, 0.75], 6), ([0.4, 0.8], 5), ([0.6, 0.9], 4)])
def test_a_median_that_is_not_among_the_quantiles_is_interpolated(levels, median):
    predictions = fk.compile(Identity(), loss=Quantile(levels)).get_preds(np.array([[4.0, 8.0]] * 2))
    frame = predictions.with_targets([0.0, 1.0]).to_pandas()
    assert frame.iloc[0].to_dict() == {"decoded": median, "target": 0, f"q{levels[0]}": 4, f"q{levels[1]}": 8}


@pytest.mark.parametrize("levels", [0.8, [0.2, 0.8]], ids=["one", "two"])
def test_standardized_targets_come_back_in_their_own_units_for_each_quantile(levels):
    y = np.tile([[[10.0, 1000.0]], [[30.0, 5000.0]]], (2, 1, 1))
    x = np.ones(y.shape + np.shape(levels), bool)  # Booleans are not rescaled, so each output is one deviation.
    model = fk.compile(Identity(), loss=Quantile(levels), metrics=["mae"], prepare=fk.Standardize((x, y)))
    predictions = model.get_preds((x, y))
    assert predictions.decoded.tolist() == [[[30, 5000]]] * 4
    assert model.evaluate((x, y))["mae"] == pytest.approx(1005)
    assert predictions.score("loss") == pytest.approx(1005 * (1 - np.mean(levels)))


def test_outputs_without_an_axis_of_quantiles_are_refused():
    with pytest.raises(fk.ShapeError, match=r"quantiles last: \(12, 4, 3\)"):
        Quantile(LEVELS)(OUTPUTS.reshape(12, 12), TARGETS)


@pytest.mark.parametrize("quantiles", [0, 1, 90, [], [0.9, 0.1], [0.5, 0.5], "0.5", None])
def test_impossible_quantiles_are_refused(quantiles):
    with pytest.raises(ValueError, match="quantile"):
        Quantile(quantiles)
