"""The windows of a series: what they hold, how they split, and that they are never copied whole."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, hook, quiet, same_bits, weights_of

import fitkit as fk
from fitkit.data.memmap import is_on_disk

STEPS = np.arange(40.0)
WIDE = np.stack([STEPS, STEPS + 100, STEPS + 200], axis=1)


class Repeat(Identity):
    """Forecasts that the last value of the first channel stays."""

    def __call__(self, x):
        return super().__call__(x[:, -1:, :1])


def random_windows(seed):
    """Return windows of a series whose values are their own time steps, and a fraction that can split them."""
    generator = np.random.default_rng(seed)
    window, horizon, stride = generator.integers(1, 9, 3)
    series = np.arange(generator.integers(120, 300), dtype=float)
    return fk.Dataset.from_series(series, window=window, horizon=horizon, stride=stride), generator.uniform(0.1, 0.4)


@pytest.mark.parametrize(("window", "horizon", "stride"), [(1, 1, 1), (5, 3, 1), (5, 3, 4), (2, 2, 9), (30, 10, 1)])
def test_windows_equal_those_of_a_plain_loop(window, horizon, stride):
    data = fk.Dataset.from_series(WIDE, window=window, horizon=horizon, stride=stride, target=[2, 0])
    starts = list(range(0, len(WIDE) - window - horizon + 1, stride))
    assert data.index.tolist() == starts
    assert data.x.tolist() == [WIDE[start : start + window].tolist() for start in starts]
    assert data.y.tolist() == [WIDE[start + window :][:horizon, [2, 0]].tolist() for start in starts]


def test_a_flat_series_has_one_channel_and_all_channels_are_targets_by_default():
    flat = fk.Dataset.from_series(STEPS.tolist(), window=4)
    assert (flat.x.shape, flat.y.shape) == ((36, 4, 1), (36, 1, 1))
    assert fk.Dataset.from_series(WIDE, window=4).y.shape == (36, 1, 3)


@pytest.mark.parametrize("stride", [1, 5, 7])
def test_without_a_horizon_the_last_window_ends_with_the_series(stride):
    latest = fk.Dataset.from_series(STEPS, window=4, horizon=None, stride=stride)[-1]
    assert (latest.x.ravel().tolist(), latest.y, latest.index.tolist()) == ([36, 37, 38, 39], None, [36])


def test_a_later_edit_of_the_array_does_not_reach_the_windows():
    series = STEPS.copy()
    data = fk.Dataset.from_series(series, window=4)
    series[:] = np.nan
    assert np.isfinite(data.x).all()


def test_a_mapped_series_stays_on_disk(tmp_path):
    np.save(tmp_path / "series.npy", WIDE)
    train, _ = fk.Dataset.from_series(np.load(tmp_path / "series.npy", mmap_mode="r"), window=4).split(0.2)
    assert is_on_disk(train.x)
    assert train.x[3].tolist() == WIDE[3:7].tolist()


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (STEPS, {"window": 0}, "window is 0"),
        (STEPS, {"window": 4, "horizon": 0}, "horizon is 0"),
        (STEPS, {"window": 4, "stride": 1.5}, "stride is 1.5"),
        (STEPS, {"window": 40}, "40 time steps.*takes 41.*horizon=None"),
        (WIDE.T, {"window": 4}, "transpose"),
        (WIDE[None], {"window": 4}, r"\(time, channels\).*fk.Dataset\(x, y\)"),
        (WIDE, {"window": 4, "target": 3}, "target is 3"),
        (WIDE, {"window": 4, "target": "load"}, "no named columns"),
        (WIDE, {"window": 4, "target": STEPS}, "belong in the series"),
    ],
)
def test_impossible_windows_are_refused(series, options, message):
    with pytest.raises(ValueError, match=message):
        fk.Dataset.from_series(series, **options)


@pytest.mark.parametrize("seed", range(25))
def test_a_split_holds_out_the_end_and_drops_just_the_windows_that_share_its_targets(seed):
    data, fraction = random_windows(seed)
    train, valid = data.split(fraction)
    assert valid.index.tolist() == data.index[-round(fraction * len(data)) :].tolist()
    is_clean = data.y.max((1, 2)) < valid.y.min()
    assert train.index.tolist() == data.index[is_clean].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_any_selection_of_windows_still_splits_by_time(seed):
    data, fraction = random_windows(seed)
    train, valid = data[np.random.default_rng(seed).permutation(len(data))[3:]].split(fraction)
    assert train.y.max() < valid.y.min()
    assert valid.x[:, 0, 0].tolist() == valid.index.tolist()


def test_the_last_groups_of_windows_are_held_out_with_the_gap():
    data = fk.Dataset.from_series(STEPS, window=2, horizon=3)
    train, valid = data.split(0.2, groups=data.index // 10)
    assert (train.index[-1], valid.index[0]) == (27, 30)


@pytest.mark.parametrize("gap", [0, 6])
def test_a_chosen_gap_replaces_the_default(gap):
    train, valid = fk.Dataset.from_series(STEPS, window=2, horizon=3).split(0.25, gap=gap)
    assert valid.index[0] - train.index[-1] - 1 == gap


def test_windows_are_shuffled_only_on_request():
    data = fk.Dataset.from_series(STEPS, window=2, horizon=3)
    train, valid = data.split(0.25, shuffle=True)
    assert len(train) + len(valid) == len(data)
    assert train.index.max() > valid.index.min()
    with pytest.raises(ValueError, match="shuffle=True as well"):
        data.split(0.25, stratify=True)
    with pytest.raises(ValueError, match="mixes them"):
        data.split(0.25, shuffle=True, gap=2)


def test_the_worst_forecast_leads_back_to_its_place_in_the_series():
    series = np.zeros(60)
    series[52:] = 1
    _, valid = fk.Dataset.from_series(series, window=4, stride=2).split(0.5)
    assert fk.compile(Repeat(), loss="mae").get_preds(valid).top_losses(1).index.tolist() == [48]


def test_large_windows_are_matched_by_column_name_without_a_copy():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(6000, 2)), columns=["a", "b"])
    model = fk.compile(Repeat(), loss="mae")
    quiet(model, fk.Dataset.from_series(frame[:1010], window=1000, target="a")).fit(1)
    swapped = fk.Dataset.from_series(frame[["b", "a"]], window=1000, stride=2, horizon=None)
    for data in (swapped, swapped[np.arange(1, len(swapped))]):
        tracemalloc.start()
        forecasts = model.predict(data, batch_size=32)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        np.testing.assert_allclose(forecasts.ravel(), frame["a"][data.index + 999], rtol=1e-6)
        assert peak < data.x.nbytes / 4


def test_standardized_windows_equal_those_of_a_copy():
    series = np.random.default_rng(0).normal([5, -300], [2, 40], (4000, 2)).cumsum(0)
    data = fk.Dataset.from_series(series, window=1000, stride=2, horizon=None)
    for windows in (data[:1200], data[np.arange(1500, 300, -1)]):
        copied = np.array(windows.x)
        model = fk.compile(Identity(), loss="mse", prepare=fk.Standardize(windows))
        np.testing.assert_allclose(
            model.predict(windows), (copied - copied.mean((0, 1))) / copied.std((0, 1)), atol=1e-5
        )


@pytest.mark.slow
def test_a_resumed_fit_on_gathered_windows_is_exact(tmp_path):
    series = np.random.default_rng(0).normal(size=(3400, 2))
    train, valid = fk.Dataset.from_series(series, window=1200, horizon=3, target=0).split(0.1)

    def fit(directory, *callbacks):
        net = nnx.LinearGeneral((1200, 2), (3, 2), axis=(1, 2), rngs=nnx.Rngs(0))
        model = fk.compile(net, loss=fk.losses.Quantile([0.2, 0.8]), metrics=["mae"], prepare=fk.Standardize(train))
        trainer = quiet(model, train, valid, batch_size=128, directory=directory, if_exists="resume")
        history = trainer.fit_one_cycle(2, callbacks=callbacks).history
        return weights_of(net), history

    fit(tmp_path / "broken", hook(23, on_interval=lambda run: run.stop()))
    (resumed, history), (unbroken, expected) = fit(tmp_path / "broken"), fit(tmp_path / "whole")
    assert same_bits(resumed, unbroken)
    assert history["val_mae"] == expected["val_mae"]


@pytest.mark.slow
def test_nothing_from_the_series_to_the_predictions_copies_the_windows():
    series = np.random.default_rng(0).normal(size=(30_000, 2))
    tracemalloc.start()
    try:
        data = fk.Dataset.from_series(series, window=1000, target=0)
        train, valid = data.split(0.5)
        model = fk.compile(Repeat(), loss="mse", metrics=["mae"], prepare=fk.Standardize(train))
        history = quiet(model, train, valid, batch_size=64).fit(1).history
        model.predict(data)
        worst = model.get_preds(valid, with_x=True).top_losses(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert history["val_mae"] == [pytest.approx(abs(valid.x[:, -1, 0] - valid.y[:, 0, 0]).mean(), rel=1e-3)]
    assert worst.x[0].tolist() == series[worst.index[0] :][:1000].tolist()
    assert peak < data.x.nbytes / 10
