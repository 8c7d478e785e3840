"""The plot of past, truth and forecast."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, Identity
from matplotlib.figure import Figure

import fitkit as fk

FRAME = pd.DataFrame({"heat": np.arange(12.0), "$load$": np.arange(12.0) + 100})


class Fan(Identity):
    """Forecasts two steps of the last channel: its last value, and one less and one more."""

    def __call__(self, x):
        return super().__call__(x[:, -1:, -1:] + jnp.array([[-1.0, 0, 1]] * 2))


def forecasts(series, **options):
    data = fk.Dataset.from_series(series, **{"window": 3, "horizon": 2, **options})
    return fk.compile(Fan(), loss=fk.losses.Quantile([0.1, 0.5, 0.9])).get_preds(data, with_x=True)


@pytest.fixture(scope="module")
def predictions():
    return forecasts(FRAME, target="$load$")


def drawn(predictions, *row, **options):
    """Return the axes, and the points of each line."""
    ax = predictions.plot_forecast(*row, ax=Figure().subplots(), **options)
    return ax, [line.get_xydata().tolist() for line in ax.lines]


def test_it_draws_the_past_of_the_target_the_truth_the_median_and_a_band(predictions):
    ax, lines = drawn(predictions, 1, target="$load$")
    assert [[-2, 101], [-1, 102], [0, 103]] in lines
    assert [[1, 104], [2, 105]] in lines
    assert [[1, 103], [2, 103]] in lines
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {102, 104}
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["past", "truth", "forecast", "10% to 90%"]
    assert (ax.get_title(), ax.get_ylabel()) == ("window 1", "$load$")


def test_a_forecast_beyond_the_end_has_no_truth():
    ax, lines = drawn(forecasts(FRAME.to_numpy(), horizon=None, target=1))
    assert [[-2, 109], [-1, 110], [0, 111]] in lines
    assert "truth" not in [text.get_text() for text in ax.get_legend().get_texts()]


def test_one_of_several_targets_is_drawn_from_plain_arrays():
    x = np.arange(6.0).reshape(1, 3, 2)
    _, lines = drawn(fk.Predictions(x[:, :2] + 10, x=x, task="regression"), target=1)
    assert lines[:2] == [[[-2, 1], [-1, 3], [0, 5]], [[1, 11], [2, 13]]]


def test_an_unknown_past_is_not_guessed():
    with pytest.raises(fk.ShapeError, match="which channel"):
        drawn(fk.Predictions(np.zeros((1, 4)), x=np.zeros((1, 3, 2)), task="regression"))
    with pytest.raises(fk.DataError, match="with_x=True"):
        drawn(fk.Predictions([0.5]))


def test_saved_forecasts_keep_their_quantiles_and_their_target(predictions, tmp_path):
    predictions.save(tmp_path / "forecasts.npz")
    for path in (tmp_path / "forecasts.npz", ROOT / "tests" / "stored" / "forecasts-v1" / "predictions.npz"):
        loaded = fk.Predictions.load(path)
        assert drawn(loaded)[1] == drawn(predictions)[1]
        assert loaded.score("mae") == 1.5
