import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import TimeSeriesSplit

import fitkit as fk
from fitkit.folds.splitting import forward_splits, groups_of, random_splits, strata_of, take


@pytest.mark.parametrize("seed", range(10))
def test_each_row_is_validated_once_and_each_stratum_is_spread_evenly(seed):
    generator = np.random.default_rng(seed)
    rows, folds = generator.integers(20, 200), generator.integers(2, 8)
    strata = generator.choice(4, rows, p=[0.6, 0.3, 0.07, 0.03])
    splits = random_splits(rows, folds, strata, None, seed)
    assert sorted(np.concatenate([split.valid for split in splits])) == list(range(rows))
    assert all(sorted([*split.train, *split.valid]) == list(range(rows)) for split in splits)
    counts = np.array([np.bincount(strata[split.valid], minlength=4) for split in splits])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(1)) <= 1


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_and_strata_stay_about_even(seed):
    generator = np.random.default_rng(seed)
    groups = np.unique(generator.integers(0, 60, 600), return_inverse=True)[1]
    strata = (groups % 4 == 0).astype(int)
    for split in random_splits(600, 5, strata, groups, seed):
        assert not set(groups[split.train]) & set(groups[split.valid])
        assert abs(len(split.valid) - 120) < 25
        assert abs(strata[split.valid].mean() - strata.mean()) < 0.08


def test_every_fold_gets_a_group_even_if_one_group_has_most_rows():
    groups = np.array([0] * 50 + [1, 2, 3])
    assert sorted(len(split.valid) for split in random_splits(53, 4, groups % 2, groups, 0)) == [1, 1, 1, 50]


@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
def test_the_seed_decides_the_split(groups):
    first, again, other = (random_splits(40, 4, None, groups, seed)[0].valid.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_windows_are_split_as_scikit_learn_splits_a_series_with_a_gap():
    windows = fk.Dataset.from_series(np.arange(100.0), window=5, horizon=4)
    expected = TimeSeriesSplit(4, gap=3).split(np.arange(len(windows)))
    for split, (train, valid) in zip(forward_splits(windows, 4), expected, strict=True):
        assert (split.train.tolist(), split.valid.tolist()) == (train.tolist(), valid.tolist())
        assert take(windows, split.train).y.max() < take(windows, split.valid).y.min()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_gives_rows_of_its_own_kind_and_labels_by_a_columns_name(kind):
    frame = kind({"town": ["Ely", "Rye", "Ely", "Hay"], "size": [1.5, 2.0, 3.0, 4.0]})
    rows = take(frame, np.array([1, 3]))
    assert type(rows) is type(frame)
    assert np.asarray(rows["size"]).tolist() == [2.0, 4.0]
    assert groups_of(frame, "town").tolist() == strata_of(frame, "town").tolist() == [0, 1, 0, 2]


X = np.zeros((6, 2))
FRAME = pd.DataFrame({"town": list("aabbcc"), "size": np.arange(6) / 4})
WINDOWS = fk.Dataset.from_series(np.arange(20.0), window=3, horizon=6)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, X), {"folds": 1}, "folds is 1"),
        ((X, X), {"folds": 7}, "only 6 rows"),
        ((X, X), {"workers": 0}, "workers is 0"),
        ((X, X), {"groups": [1, 2]}, "one label for each of the 6 rows"),
        ((X, X), {"groups": "town"}, "Pass a label for each row"),
        (X, {}, "rows that can be chosen by number"),
        (FRAME, {"groups": "town"}, "only 3 groups"),
        (FRAME, {"groups": "twon"}, "columns are 'town'"),
        (FRAME, {"stratify": "size"}, "needs class labels"),
        (WINDOWS, {"stratify": True}, "forward in time"),
        (WINDOWS, {}, "too few for 5 folds"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_before_any_fold(data, options, message):
    with pytest.raises(ValueError, match=message):
        fk.cross_validate(lambda train, valid, fold: pytest.fail("It was called."), data, **options)
