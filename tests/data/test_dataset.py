"""Building, indexing and splitting a Dataset."""

import numpy as np
import pytest

import fitkit as fk


def with_value(value):
    x = np.zeros((5, 3))
    x[3, 1] = value
    return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((5, 2)), "y": np.zeros(4)}, "x has 5 rows but y has 4"),
        ({"x": np.zeros((0, 2))}, "no rows"),
        ({"x": 3.0}, "one entry per row"),
        ({"x": [[[1, 2]], [[3]]]}, "differ in shape"),
        ({"x": with_value(np.nan)}, "NaN at row 3, column 1.*allow_nan"),
        ({"x": with_value(-np.inf)}, "infinite.*row 3, column 1"),
        ({"x": with_value(1e300)}, "row 3, column 1, which is infinite in float32"),
        ({"x": [1, 2], "y": [0.0, np.nan]}, "y has NaN at row 1"),
        ({"x": np.array([0, 4_294_967_301])}, "4294967301 at row 1.*32 bits"),
        ({"x": np.array([0, 2**32], np.uint64)}, "32 bits"),
        ({"x": [0, 2**70]}, "too large"),
        ({"x": ["a", "b"]}, "must hold numbers"),
        ({"x": [1, 2], "y": ["a", None]}, "None at row 1"),
        ({"x": np.ma.masked_equal([1, 2], 2)}, "masked"),
        ({"x": (row for row in [1, 2])}, "only once"),
        ({"x": (np.zeros(2), np.zeros(3))}, r"x\[0\] has 2 rows but x\[1\] has 3"),
        ({"x": [1, 2], "weights": [1, -1]}, "-1 at row 1"),
        ({"x": [1, 2], "weights": [1, np.nan]}, "row 1"),
        ({"x": [1, 2], "weights": np.ones((2, 2))}, "one number a row"),
        ({"x": [1, 2], "weights": [1]}, "weights has 1"),
    ],
)
def test_bad_arrays_are_refused_with_their_location(arguments, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset(**arguments)


@pytest.fixture
def nan_in_the_last_row():
    x = np.zeros((3000, 10, 20), np.float32)
    x[2999, 4, 7] = np.nan
    return x


def test_a_bad_value_far_into_the_data_is_located(nan_in_the_last_row):
    with pytest.raises(fk.DataError, match=r"row 2999, position \(4, 7\)"):
        fk.Dataset(nan_in_the_last_row)


def test_a_subset_keeps_allowing_nan(nan_in_the_last_row):
    assert len(fk.Dataset(nan_in_the_last_row, allow_nan=True)[10:]) == 2990


def test_values_that_float32_cannot_tell_apart_give_a_warning():
    with pytest.warns(fk.FitWarning, match="column 1"):
        fk.Dataset(np.array([[0, 1700000001.0], [1, 1700000002.0]]))


def test_large_or_constant_columns_give_no_warning():
    fk.Dataset(np.array([[0.1, 1e12, 0.3], [0.1, 3e12, 0.1 + 0.2]]))


@pytest.fixture
def numbered_rows():
    return fk.Dataset(np.arange(10)[:, None], np.arange(10), weights=np.arange(10)[:, None])


@pytest.mark.parametrize(
    ("index", "rows"), [(slice(2, 4), [2, 3]), ([7, 1], [7, 1]), (-1, [9]), (np.arange(10) > 7, [8, 9])]
)
def test_indexing_keeps_rows_paired(numbered_rows, index, rows):
    subset = numbered_rows[index]
    assert subset.x[:, 0].tolist() == subset.y.tolist() == subset.weights.tolist() == rows


def test_an_empty_selection_is_refused(numbered_rows):
    with pytest.raises(fk.DataError, match="no rows"):
        numbered_rows[[]]


def test_a_fractional_index_is_refused(numbered_rows):
    with pytest.raises(IndexError):
        numbered_rows[[0.5]]


def test_a_stratified_split_keeps_each_share():
    _, valid = fk.Dataset(np.arange(20), [0] * 15 + [1] * 5).split(0.2, stratify=True)
    assert valid.y.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("seed", range(10))
def test_a_split_is_a_repeatable_partition(seed):
    generator = np.random.default_rng(seed)
    rows = int(generator.integers(20, 200))
    fraction = generator.uniform(0.1, 0.9)
    stratify = bool(seed % 2)
    data = fk.Dataset(np.arange(rows), generator.integers(0, 4, rows))
    train, valid = data.split(fraction, seed=seed, stratify=stratify)
    assert sorted([*train.x, *valid.x]) == list(range(rows))
    assert len(valid) == round(fraction * rows)
    assert np.array_equal(valid.x, data.split(fraction, seed=seed, stratify=stratify)[1].x)
    assert not np.array_equal(valid.x, data.split(fraction, seed=seed + 1, stratify=stratify)[1].x)
    if stratify:
        assert np.all(abs(np.bincount(valid.y, minlength=4) - np.bincount(data.y) * len(valid) / rows) <= 1)


@pytest.mark.parametrize("fraction", [0, 1, 0.01, 20, -0.1, np.nan, "0.2"])
def test_a_split_needs_rows_on_both_sides(fraction):
    with pytest.raises(ValueError, match="fraction"):
        fk.Dataset(np.arange(10)).split(fraction)
