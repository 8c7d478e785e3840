"""Rows, columns and weights that carry names or labels are matched by those, and not by position."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import Identity, mean_output, warnings_before_step_1

import fitkit as fk
from fitkit.data.dataset import columns_of
from fitkit.data.encoder import Encoder, TargetSpec, Vocabulary

FRAME = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0, 6.0]}, index=[2, 0, 1])
OTHER_ORDER = FRAME[["b", "a"]]


def test_a_missing_category_is_not_read_as_a_value():
    with pytest.raises(fk.DataError, match="NaN at row 1"):
        fk.Dataset(pd.DataFrame({"a": pd.Categorical([5, None, 7]), "b": pd.Categorical([5, 6, 7])}))


@pytest.mark.slow
def test_a_null_in_an_arrow_dictionary_is_not_read_as_a_value():
    import pyarrow as pa

    table = pa.table({"a": pa.array([5, None, 7]).dictionary_encode(), "b": [1, 2, 3]})
    for x in (table, table["a"]):
        with pytest.raises(fk.DataError, match="NaN at row 1"):
            fk.Dataset(x)


@pytest.mark.parametrize(
    "rows",
    [
        OTHER_ORDER.to_dict("records"),
        list(OTHER_ORDER.itertuples(index=False)),
        [OTHER_ORDER.iloc[0], FRAME.iloc[1], FRAME.iloc[2]],
        [OTHER_ORDER[:1], FRAME[1:2], FRAME[2:]],
        pl.DataFrame(OTHER_ORDER.to_dict("list")).to_struct(),
    ],
)
def test_rows_with_names_are_matched_by_name(rows):
    data = fk.Dataset(rows, [0, 1, 2])
    assert columns_of(data) == {"x": ("b", "a")}
    x = Vocabulary(columns={"x": ("a", "b")}).inputs("inputs", data)
    assert x.reshape(3, 2).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_target_among_the_inputs_is_told_unless_the_model_does_not_take_it():
    data = fk.Dataset(FRAME, FRAME.b)
    with pytest.warns(fk.FitWarning, match="'b' is also a column"):
        Encoder().with_names_of(data, data)
    Encoder(Vocabulary(columns={"x": ("a",)})).with_names_of(data, data)
    shifted = fk.Dataset(FRAME, FRAME.b.shift(-1).fillna(0))
    Encoder().with_names_of(shifted, shifted)


@pytest.mark.parametrize("rows", [fk.Dataset(FRAME), fk.Predictions(FRAME)])
def test_a_choice_that_pandas_would_make_by_label_is_told(rows):
    with pytest.warns(fk.FitWarning, match="another order"):
        rows[FRAME.sort_index().a > 1]
    with pytest.warns(fk.FitWarning, match="labels of other rows"):
        rows[FRAME.index[:1]]
    assert rows[FRAME.a > 1].index.tolist() == [0, 1]


def test_a_regression_keeps_targets_that_have_classes():
    data = fk.Dataset(np.zeros(3), [5, 6, 7], classes=[5, 6, 7])
    encoder = Encoder(target_specs=(TargetSpec(numeric_loss="mse"),)).with_names_of(data, data)
    assert encoder.rows("train", data).y.tolist() == [5, 6, 7]


@pytest.mark.parametrize("route", [fk.Dataset.from_source, lambda rows: fk.Stream([tuple(zip(*rows, strict=True))])])
@pytest.mark.parametrize(("kind", "is_told"), [(int, True), (float, False)])
def test_row_numbers_in_the_place_of_weights_are_told(route, kind, is_told):
    data = route([(0.5, 0.5, kind(number)) for number in range(16)])
    found = warnings_before_step_1(fk.compile(Identity(), loss=mean_output), data)
    assert any("rows' numbers" in message for message in found) == is_told


def test_class_weights_in_a_series_go_by_its_index():
    weights = 1 / pd.Series(["b", "b", "b", "b", "a"]).value_counts()
    loss = fk.losses.CrossEntropy(class_weight=weights)
    assert loss.row_losses(np.zeros((2, 2)), np.arange(2), ("a", "b")).row_weights.tolist() == [1, 0.25]
    with pytest.warns(fk.FitWarning, match="paired by position"):
        loss.row_losses(np.zeros((2, 2)), np.arange(2), None)
