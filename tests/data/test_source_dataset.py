"""The rows of a source get the checks that arrays get."""

from collections import UserDict

import numpy as np
import pandas as pd
import pytest
from helpers import Identity

import fitkit as fk

MASKED = np.ma.masked_equal([[1.0, 2.0], [3.0, -999.0]], -999)


@pytest.mark.parametrize(
    "data",
    [
        lambda: list(MASKED),
        lambda: fk.Stream([(MASKED, np.zeros((2, 2)))]),
        lambda: fk.Stream([(list(MASKED), np.zeros((2, 2)))]),
        lambda: fk.Dataset.from_source([(row, 0) for row in MASKED]),
        lambda: fk.Dataset.from_source([([row], 0) for row in MASKED]),
        lambda: fk.Dataset.from_source([(0, label) for label in MASKED[:, 1]]),
    ],
)
def test_masked_values_are_refused_on_every_route(data):
    with pytest.raises(fk.DataError, match="masked values"):
        fk.compile(Identity(), loss="mae").predict(data())


def test_a_masked_array_with_nothing_masked_is_read():
    assert fk.Dataset.from_source([(row, 0) for row in MASKED[:1]]).x.tolist() == [[1, 2]]


def test_a_row_may_be_any_mapping():
    assert fk.Dataset.from_source([(UserDict(ids=[1, 2]), 0)]).x["ids"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("folder", "the path 'folder', but from_source opens no files"),
        ({"train": [], "test": []}, "If these are splits"),
        (pd.DataFrame({"a": [1]}), "takes frames"),
    ],
)
def test_what_does_not_give_rows_is_refused_with_the_cause(source, cause):
    with pytest.raises(fk.DataError, match=cause):
        fk.Dataset.from_source(source)


def test_a_pair_of_whole_arrays_as_a_source_is_told():
    with pytest.warns(fk.FitWarning, match="two rows"):
        fk.Dataset.from_source((np.zeros(5), np.zeros(5)))


def test_a_series_is_read_by_position():
    rows = pd.Series([(0.0, 10), (1.0, 11), (2.0, 12)], index=[2, 0, 7])
    assert fk.Dataset.from_source(rows).y.tolist() == [10, 11, 12]
