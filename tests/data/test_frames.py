"""Frames and other kinds of arrays as data: their values, column names and labels."""

import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from flax import nnx
from helpers import Identity, quiet

import fitkit as fk

VALUES = np.array([[1, 0], [2, 1], [250, 1]])


@pytest.mark.parametrize(
    "x",
    [
        VALUES.tolist(),
        jnp.asarray(VALUES),
        np.asfortranarray(VALUES, float),
        VALUES.astype(">f8"),
        VALUES.astype(">i2")[::-1].copy()[::-1],
        VALUES.astype(np.uint8),
        pd.DataFrame({"a": pd.array([1, 2, 250], "Int64"), "b": pd.array([False, True, True], "boolean")}),
        pd.DataFrame({"a": pd.Categorical([1, 2, 250]), "b": [0.0, 1, 1]}),
        pd.Series(list(VALUES)),
        pl.DataFrame({"a": pl.Series([1, 2, 250], dtype=pl.Decimal(5, 1)), "b": [False, True, True]}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_every_kind_of_array_reaches_the_step_unchanged(x):
    model = fk.compile(Identity(), loss="mae")
    assert model.predict(x).tolist() == VALUES.tolist()
    assert model.evaluate((x, x))["loss"] == model.evaluate(fk.Stream([(x, VALUES)]))["loss"] == 0


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('a,b\n1,"2,5"\n3,"4,5"', "'2,5' at row 0, column 'b'.*decimal comma"),
        ("a,b\n1,2\n3,(4.5)", "row 1, column 'b'.*negative number"),
        ("a;b\n1;2\n3;4", "separator"),
        ("a,b\n1,2\n3,?\n4,5", "row 1, column 'b'.*missing"),
        ("a,b\n1,2\n3,\n4,5", "row 1, column 'b'.*missing value"),
        ("a,b\n1,2024-01-31\n3,2024-02-01", "column 'b'.*date"),
        ("Prices in May,,\na,b,c\n1,2,3\n4,5,6\n7,8,9", "row 0.*title row"),
        ("a,b\n1,2\n1,2\n1,2\n1,2\n1,2\nTotal,10", "'Total' at row 5.*totals"),
        ("a,b\n1,red\n3,blue", "'red' at row 0, column 'b'.*categories"),
    ],
)
def test_a_bad_column_is_named_with_its_likely_cause(read, lines, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset(read(io.StringIO(lines)))


def test_a_column_of_dates_is_refused():
    frame = pd.DataFrame({"a": [1, 2], "when": pd.to_datetime(["2024-01-01", "2024-01-02"])})
    with pytest.raises(fk.DataError, match=r"dates.*'when'"):
        fk.Dataset(frame)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": pd.array([True, None], "boolean"), "b": [1, 2]}), "row 1, column 'a'"),
        (pl.DataFrame({"a": [1.0, 2.0], "b": [True, None]}), "row 1, column 'b'"),
    ],
    ids=["pandas", "polars"],
)
def test_a_null_is_refused(frame, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset(frame)


@pytest.mark.parametrize(
    ("labels", "message"), [(pd.Series(["a", None]), "row 1, which is missing"), (["a", np.nan], "nan at row 1")]
)
def test_a_missing_text_label_is_refused(labels, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset([1, 2], labels)


def test_rows_of_any_two_parts_are_never_paired_wrongly():
    frame = pd.DataFrame({"a": [1, 2, 3]})
    with pytest.raises(fk.DataError, match=r"x\['one'\] and x\['two'\] have different indexes"):
        fk.Dataset({"one": frame, "two": frame[::-1]})


class Sum(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(jnp.array([[1.0, 0], [10, 1]]))

    def __call__(self, table, extra):
        return table @ self.weights[...] + extra[:, None]


TABLE = pl.DataFrame({"a": [1.0, 3], "b": [2.0, 4]})
EXTRA = np.zeros(2)
SUMS = pd.DataFrame({"p": [21.0, 43], "q": [2.0, 4]})
SWAPPED = {"extra": EXTRA, "table": TABLE[["b", "a"]]}


@pytest.fixture(scope="module")
def loaded_model(tmp_path_factory):
    """Return a model that knows the names of its columns only from the files that it loaded."""
    path = tmp_path_factory.mktemp("model")
    trained = fk.compile(Sum(), loss="mse", optimizer="sgd")
    quiet(trained, ({"table": TABLE, "extra": EXTRA}, SUMS)).fit(1)
    trained.save(path)
    model = fk.compile(Sum(), loss="mse", optimizer="sgd")
    model.load(path)
    return model


def test_input_columns_are_matched_by_name_after_a_load(loaded_model):
    assert loaded_model.predict(SWAPPED)[0].tolist() == [21, 2]


def test_target_columns_are_matched_by_name_after_a_load(loaded_model):
    assert loaded_model.evaluate((SWAPPED, SUMS[["q", "p"]]))["loss"] == 0


def test_a_missing_column_is_named_after_a_load(loaded_model):
    with pytest.raises(fk.DataError, match=r"lack the columns \['b'\]"):
        loaded_model.predict({"extra": EXTRA, "table": TABLE[["a"]]})


@pytest.mark.parametrize(
    "labels", [pd.Categorical([30, 10, 30]), pd.Categorical(list("zaz")), pl.Series(list("zaz"), dtype=pl.Categorical)]
)
def test_categorical_labels_are_decoded_as_they_came(labels):
    x = np.array([[0.0, 1], [1, 0], [0, 1]])
    model = fk.compile(Identity(), loss="cross_entropy")
    trainer = quiet(model, (x, labels), (x[:1], labels[:1]))
    assert trainer.fit(1).history["val_accuracy"] == [1]
    assert model.get_preds(x).decoded.tolist() == list(labels)


def test_a_large_id_beside_floats_is_refused():
    with pytest.raises(fk.DataError, match=r"4294967301 at row 0, column 'id'.*32 bits"):
        fk.Dataset(pd.DataFrame({"id": [4294967301, 5], "v": [0.1, 0.2]}))


FRAME = pd.DataFrame({"a": [1.0, -2], "b": [-3.0, 4]})


@pytest.fixture(scope="module")
def model_of_frame_rows():
    """Return a model that was trained on a source whose rows are those of `FRAME`."""
    model = fk.compile(Identity(), loss="binary_cross_entropy")
    rows = [(FRAME.iloc[row], (FRAME > 0).to_numpy()[row]) for row in range(2)]
    quiet(model, fk.Dataset.from_source(rows)).fit(1)
    return model


def test_a_source_of_frame_rows_names_the_columns(model_of_frame_rows):
    reordered = FRAME[["b", "a"]].assign(name="bob")
    assert model_of_frame_rows.predict(reordered).tolist() == FRAME.to_numpy().tolist()


def test_a_repeated_column_is_refused(model_of_frame_rows):
    with pytest.raises(fk.DataError, match="'a' occurs twice"):
        model_of_frame_rows.predict(FRAME[["a", "a", "b"]])


def test_the_columns_of_multilabel_targets_name_the_classes(model_of_frame_rows):
    predictions = model_of_frame_rows.get_preds((FRAME, FRAME > 0))
    assert predictions.classes == ("a", "b")
    assert predictions.decoded.dtype == bool


def test_numbers_for_named_classes_warn_unless_the_stream_named_them():
    x = np.eye(3)[[0, 1, 2, 2]]
    model = fk.compile(Identity(), loss="cross_entropy")
    quiet(model, fk.Stream([(x, [0, 1, 2, 2])], classes=["low", "mid", "high"])).fit(1)
    assert model.evaluate((x, ["low", "mid", "high", "high"]))["accuracy"] == 1
    with pytest.warns(fk.FitWarning, match="places in .'low', 'mid', 'high'"):
        predictions = model.get_preds((x, [0, 1, 2, 2]))
    assert predictions.targets.tolist() == predictions.decoded.tolist() == ["low", "mid", "high", "high"]
