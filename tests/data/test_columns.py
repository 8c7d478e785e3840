"""Tables are matched by the names of their columns on every route, and a misread header is noticed."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import Identity, quiet
from scipy import sparse

import fitkit as fk

FRAME = pd.DataFrame({"Age": [1.0, 3.0], "b": [2.0, 4.0]}, index=["ann", "bob"])
SWAPPED = FRAME[["b", "Age"]]
VALUES = [[1, 2], [3, 4]]


def trained_on(*data):
    model = fk.compile(Identity(), loss="mae", optimizer="sgd")
    quiet(model, *data).fit(1)
    return model


@pytest.fixture(scope="module")
def model():
    return trained_on((FRAME, FRAME))


def check_every_route(model, table):
    """`table` has the columns of `SWAPPED`. The model returns its inputs, so a loss of 0 means the right order."""
    assert model.predict(table).tolist() == VALUES
    for x, y in [(table, np.array(VALUES, float)), (FRAME, table)]:
        assert model.evaluate((x, y))["loss"] == 0
        assert model.evaluate(fk.Stream([(FRAME, FRAME), (x, y)]))["loss"] == 0
    assert model.predict(fk.Dataset.from_source([table])).tolist() == [VALUES]
    assert trained_on((table, table)).predict(FRAME).tolist() == SWAPPED.to_numpy().tolist()


@pytest.mark.parametrize("table", [pl.DataFrame(SWAPPED.to_dict("list")), SWAPPED.to_records(index=False)], ids=type)
def test_columns_are_matched_by_name_on_every_route(model, table):
    check_every_route(model, table)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Table", "RecordBatch"])
def test_arrow_columns_are_matched_by_name_on_every_route(model, kind):
    import pyarrow

    make = getattr(pyarrow, kind).from_pydict
    check_every_route(model, make(SWAPPED.to_dict("list")))
    with pytest.raises(fk.DataError, match="a column and not a row"):
        fk.Dataset.from_source(make(SWAPPED.to_dict("list")))
    assert model.predict(make({"note": ["x", "y"], **SWAPPED.to_dict("list")})).tolist() == VALUES


def test_a_structured_array_may_have_other_fields(model):
    assert model.predict(SWAPPED.to_records(index=True)).tolist() == VALUES


@pytest.mark.parametrize(
    "row_of", [lambda frame, row: frame.iloc[row], lambda frame, row: frame.to_records(False)[row]]
)
def test_each_row_of_a_source_is_matched_by_name(model, row_of):
    rows = [(row_of(SWAPPED, 0), row_of(FRAME, 0)), (row_of(FRAME, 1), row_of(SWAPPED, 1))]
    predictions = model.get_preds(fk.Dataset.from_source(rows))
    assert predictions.outputs.tolist() == predictions.targets.tolist() == VALUES


@pytest.mark.parametrize("index", [range(4), [f"2024-01-0{day}" for day in range(1, 5)]])
def test_the_times_of_a_window_are_not_names(index):
    series = pd.Series([1.0, 2, 3, 4], index)
    data = fk.Dataset.from_source([(series.iloc[:2], series.iloc[:2]), (series.iloc[2:], series.iloc[2:])])
    assert trained_on(data).predict(data).tolist() == VALUES


@pytest.mark.parametrize("row", [SWAPPED.assign(note="x").iloc[1], SWAPPED.to_records()[1]], ids=type)
def test_one_row_of_a_table_is_predicted(model, row):
    assert model.predict(row).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "rows",
    [[SWAPPED.iloc[0], FRAME.iloc[1]], list(SWAPPED.itertuples()), SWAPPED.to_dict("records")],
    ids=["series", "named tuples", "dicts"],
)
def test_a_list_of_rows_is_matched_by_name(model, rows):
    assert model.predict(rows).tolist() == VALUES


def test_a_sparse_matrix_as_a_source_is_told_to_become_rows():
    with pytest.raises(fk.DataError, match=r"list\(zip"):
        fk.Dataset.from_source(sparse.csr_matrix(VALUES))


def test_one_row_keeps_its_label(model):
    assert model.get_preds(FRAME.iloc[1]).index.tolist() == ["bob"]


@pytest.mark.parametrize("name", ["Age ", "age", "\ufeffAge", "\xa0Age"])
def test_a_name_that_differs_only_in_spaces_or_case_is_pointed_out(model, name):
    with pytest.raises(fk.DataError, match="only in spaces or case: rename it 'Age'"):
        model.predict(FRAME.rename(columns={"Age": name}).assign(note="x"))


def test_a_lone_column_of_vectors_is_the_rows():
    assert fk.Dataset(pl.DataFrame({"vector": np.array(VALUES)})).x.tolist() == VALUES


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"a": [1, 2], "v": np.array(VALUES)}),
        pl.DataFrame({"v": [{"p": 1, "q": 2}]}),
        pd.DataFrame({"a": [1, 2], "v": VALUES}),
    ],
)
def test_any_other_nested_column_is_named(frame):
    with pytest.raises(fk.DataError, match="several values in each cell of the column 'v'"):
        fk.Dataset(frame)


def test_the_sparse_rows_of_a_source_are_made_dense():
    assert fk.Dataset.from_source(list(sparse.csr_matrix(VALUES))).x.tolist() == VALUES


@pytest.mark.parametrize("x", [sparse.csr_matrix(VALUES), list(sparse.csr_matrix(VALUES))], ids=type)
def test_other_sparse_data_is_told_to_become_dense(x):
    with pytest.raises(fk.DataError, match="toarray"):
        fk.Dataset(x)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    "lines",
    [
        "7.4,0.7,0,1.9\n7.8,0.88,0,2.6",
        "5.1,3.5,1.4,0.2\n4.9,3.0,1.4,0.2\n5.0,3.6,1.7,0.4",
        "63,1,145,1\n67,1,160,0",
        "0.5,0.5,-1e-3\n1,2,3",
    ],
)
def test_a_header_of_numbers_gives_a_warning(read, lines):
    with pytest.warns(fk.FitWarning, match="header may be a row.*header=None"):
        fk.Dataset(read(io.StringIO(lines)))


def test_a_header_of_numbers_in_a_stream_gives_a_warning():
    frame = FRAME.set_axis(["3.4", "0.7"], axis=1)
    with pytest.warns(fk.FitWarning, match="header may be a row"):
        trained_on(fk.Stream([(frame, VALUES)]))


@pytest.mark.parametrize(
    "names",
    [
        [0, 1, 2],
        ["2", "0", "1"],
        [3, 0, 5],
        ["0"],
        ["2019", "2021", "2020", "2015"],
        ["400.5", "410.2", "425.9"],
        [4000.0, 3996.1, 3992.3],
        ["0.1", "0.5", "0.9"],
        ["7.4", "pH"],
    ],
    ids=str,
)
def test_positions_years_and_scales_are_names(names):
    fk.Dataset(pd.DataFrame(np.random.default_rng(0).random((9, len(names))), columns=names))


def test_a_module_that_is_compiled_again_keeps_the_order_of_its_columns():
    module = Identity()
    quiet(fk.compile(module, loss="mse"), (FRAME, FRAME.to_numpy())).fit(1)
    again = fk.compile(module, loss="mae")
    assert again.predict(FRAME[["b", "Age"]]).tolist() == FRAME.to_numpy().tolist()
    assert again.evaluate((FRAME[["b", "Age"]], FRAME.to_numpy()))["loss"] == 0


def test_a_module_that_is_compiled_again_keeps_the_order_of_its_classes():
    module = Identity()
    logits, labels = np.eye(2), ["ok", "fraud"]
    quiet(fk.compile(module, loss="cross_entropy"), fk.Dataset(logits, labels, classes=labels)).fit(1)
    assert fk.compile(module, loss="cross_entropy").evaluate((logits, labels))["accuracy"] == 1
