"""Rows keep their index from the frame to the saved predictions."""

import datetime

import numpy as np
import pandas as pd
import pytest
from helpers import Identity

import fitkit as fk

# Each row's value is its label in the index, and the model returns its input.
SHUFFLED = pd.DataFrame({"a": np.arange(10.0)}).sample(frac=1, random_state=0).rename_axis("id")


@pytest.fixture(scope="module")
def model():
    return fk.compile(Identity(), loss="mae")


@pytest.mark.parametrize("x", [SHUFFLED, np.arange(10.0)[:, None]], ids=["frame", "array"])
def test_the_index_survives_splitting_indexing_and_top_losses(model, x):
    _, valid = fk.Dataset(x, np.zeros(10))[::-1].split(0.6)
    assert valid.index.tolist() == valid.x.ravel().tolist()
    worst = model.get_preds(valid[1:]).top_losses(3)
    assert worst.index.tolist() == worst.to_pandas(index=True).index.tolist() == sorted(valid.x[1:, 0])[:-4:-1]


def test_the_index_of_a_source_is_its_row_numbers(model):
    data = fk.Dataset.from_source([np.array([float(row)]) for row in range(10)])[[7, 2]]
    assert model.get_preds(data).index.tolist() == [7, 2]


def test_a_frame_by_index_aligns_with_the_data(model):
    joined = SHUFFLED.assign(p=model.get_preds(SHUFFLED).to_pandas(index=True).decoded)
    assert joined.p.tolist() == joined.a.tolist()


def test_a_frame_by_position_warns_unless_it_was_asked_for(model):
    predictions = model.get_preds(SHUFFLED)
    with pytest.warns(fk.FitWarning, match=r"to_pandas\(index=True\)"):
        frame = predictions.to_pandas()
    pd.testing.assert_frame_equal(frame, predictions.to_pandas(index=False))
    assert frame.index.tolist() == list(range(10))


def test_an_index_of_positions_gives_no_warning(model):
    model.get_preds(SHUFFLED.sort_index())[::-2].to_pandas()
    model.get_preds(fk.Dataset(SHUFFLED.to_numpy())[5:]).to_pandas()


def test_targets_in_another_order_give_a_warning(model):
    predictions = model.get_preds(SHUFFLED)
    assert predictions.with_targets(SHUFFLED.a).index.equals(SHUFFLED.index)
    with pytest.warns(fk.FitWarning, match="another order"):
        predictions.with_targets(SHUFFLED.a.sort_index())


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 7, 2], name="id"),
        pd.Index(["é", "b", np.nan]),
        pd.Index([1, "1", (2, "c")], tupleize_cols=False),
        pd.Index([1, None, 3], dtype="Int64"),
        pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.Index([datetime.date(2024, 1, day) for day in (3, 1, 2)]),
        pd.MultiIndex.from_arrays([list("aab"), pd.date_range("2024", periods=3)], names=["shop", "day"]),
    ],
    ids=lambda index: str(index.dtype),
)
def test_the_index_is_saved(tmp_path, index):
    fk.Predictions(pd.Series([1.5, 2.5, 3.5], index)).save(tmp_path / "p")
    loaded = fk.Predictions.load(tmp_path / "p").index
    assert len(loaded) == 3
    assert loaded.dropna().equals(index.dropna())
    assert (loaded.dtype, loaded.names) == (index.dtype, index.names)


def test_positions_before_a_split_are_saved(model, tmp_path):
    model.get_preds(fk.Dataset(SHUFFLED.to_numpy())[[7, 2]]).save(tmp_path / "p")
    loaded = fk.Predictions.load(tmp_path / "p")
    assert (loaded.index.tolist(), loaded.indices.tolist()) == ([7, 2], [0, 1])
