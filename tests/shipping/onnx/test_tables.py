"""The graph of a table, held against `Table.transform`."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import fitkit as fk
from fitkit.base.warner import Warner
from fitkit.prepare.tables.rows import read_rows
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.tables.features import add_table
from fitkit.shipping.onnx.tables.inputs import raw_inputs

ALLOW = ("numbers_as_text", "identifier_column", "target_leak")
NAT = np.iinfo(np.int64).min


class OneColumn:
    """A table that has learned from one column, and a session of its graph. The example is the first row alone."""

    def __init__(self, values, *, categorical=False):
        frame = pd.DataFrame({"c": values, "y": np.random.default_rng(0).normal(size=len(values))})
        self.table = fk.Table(frame, "y", categorical=["c"] if categorical else None, allow=ALLOW)
        inputs = raw_inputs([self.table], read_rows(frame[:1], "x"), Warner())
        self.dtype = inputs["c"].example.dtype
        graph = Graph()
        names = {"c": graph.add_input("c", self.dtype, ("rows", 1))}
        graph.add_output(add_table(graph, self.table, inputs, names), "x", np.float32, ("rows", self.table.width))
        model = graph.to_model()
        onnx.checker.check_model(model, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, fed):
        return self.session.run(None, {"c": np.array(fed, self.dtype)[:, None]})[0]

    def assert_agrees(self, rows, fed=None):
        with warnings.catch_warnings(action="ignore", category=fk.FitWarning):
            expected = self.table.transform({"c": rows})
        np.testing.assert_allclose(self.run(rows if fed is None else fed), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("trained_on", [[1.0, 2.5, 4.0, 9.0], [1.0, np.nan, 4.0, 9.0]])
def test_numbers_agree_for_gaps_and_far_outliers(trained_on):
    column = OneColumn(trained_on)
    assert column.dtype == np.float32
    column.assert_agrees([np.nan, 0.0, 3.25, -1e30, 3e38, 1e-30])


def test_a_large_centre_costs_no_precision():
    column = OneColumn([16_000_001, 16_000_002, 16_000_003, 16_000_006])
    column.assert_agrees([16_000_000, 16_000_002, 16_000_003])


def test_numbers_that_float32_blurs_are_told():
    with pytest.warns(fk.FitWarning, match="'c' holds numbers around 17000000.* moves them by up to 64"):
        OneColumn(1.7e9 + np.arange(100))


def test_an_infinite_number_fails_the_run():
    with pytest.raises(Exception, match="The input 'c' is infinite"):
        OneColumn([1.0, 2.0, 4.0]).run([1.0, -np.inf])


def test_booleans_and_numbers_that_were_text_are_fed_as_numbers():
    OneColumn([True, False, None, True]).assert_agrees([False, None, True], [0, np.nan, 1])
    OneColumn(["$1,200", "$35", "n/a", "$7"]).assert_agrees(["$2,000", "-"], [2000, np.nan])
    OneColumn([True, False, True], categorical=True).assert_agrees([False, True, None], [0, 1, np.nan])


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_dates_agree_before_1970_and_for_gaps(zone):
    seconds = np.random.default_rng(0).integers(-3e9, 3e9, 40)
    seconds[5] = NAT
    times = pd.Series(seconds.astype("datetime64[s]"))
    times = times if zone is None else times.dt.tz_localize("UTC").dt.tz_convert(zone)
    column = OneColumn(times[:20])
    assert (column.dtype, column.table.width) == (np.int64, 8)
    column.assert_agrees(times, seconds)


def test_a_missing_date_that_was_divided_down_to_seconds_is_still_missing():
    column = OneColumn(["2024-01-31", None, "2021-05-02"])
    column.assert_agrees([None] * 3, [NAT // 10**3, NAT // 10**6, NAT // 10**9])


def test_dates_in_milliseconds_fail_the_run():
    with pytest.raises(Exception, match="must be in seconds since 1970"):
        OneColumn(["2024-01-31", "2021-05-02"]).run([1_700_000_000_000])


@pytest.mark.parametrize("gaps", [[], [None]])
def test_categories_agree_whatever_their_case_and_spaces(gaps):
    column = OneColumn(["New York", "ely", "Zürich", "ΑΘΗΝΑ", "Straße", "007", "2.5", "True", "a b c", *gaps])
    column.assert_agrees(
        [
            *(
                "new york",
                " NEW   York ",
                "New\tYork\r\n",
                "\xa0Ely\n",
                "ELY",
                "newyork",
                "New",
                "New York City",
                "e ly",
            ),
            *("ZÜRICH", " zürich", "Zu\u0308rich", "Zurich", "αθηνα", "STRASSE", "straße"),
            *("7", "07.00 ", "7.", "7.5", "-7", "2.50", "1", "TRUE", "false", "9" * 30),
            *("A B C ", "a b c d", "a b c d e f", "", "  ", "NA", " n/a", "None", "-", None, np.nan),
        ]
    )
    assert column.run([]).shape == (0, column.table.width)
    column.assert_agrees([""])


def test_a_category_of_very_many_words_and_lines_is_found():
    texts = ["\n".join(f"word {number}" for number in range(count)) for count in (30, 31)]
    OneColumn(texts * 2).assert_agrees([*texts, "word 0"])


def test_thousands_of_categories_agree_with_the_rare_and_the_unseen():
    names = [f"Town {number}" for number in range(3200)]
    column = OneColumn(names[:3000] * 3 + names[3000:3100])
    assert column.table.width == 17
    column.assert_agrees([name.upper() for name in names])


def test_a_column_whose_categories_are_all_rare_gives_no_floats():
    frame = pd.DataFrame({"c": [f"t{number // 2}" for number in range(60)], "n": np.arange(60.0) % 7, "y": 0.5})
    table = fk.Table(frame.assign(y=np.random.default_rng(0).normal(size=60)), "y", allow=ALLOW)
    inputs = raw_inputs([table], read_rows(frame, "x"), Warner())
    graph = Graph()
    names = {name: graph.add_input(name, own.example.dtype, ("rows", 1)) for name, own in inputs.items()}
    graph.add_output(add_table(graph, table, inputs, names), "x", np.float32, ("rows", table.width))
    session = onnxruntime.InferenceSession(graph.to_model().SerializeToString())
    (found,) = session.run(None, {name: own.example for name, own in inputs.items()})
    np.testing.assert_allclose(found, table.transform(frame), atol=1e-6)


def test_categories_that_are_numbers_are_fed_as_numbers():
    values = [0.0, -3.0, 16_777_215.0, np.nan, *np.random.default_rng(0).normal(size=15)]
    column = OneColumn(values, categorical=True)
    assert column.dtype == np.float32
    column.assert_agrees([*values, -0.0, 5.0, 16_777_214.0, 0.5])


def test_ids_that_float32_cannot_tell_apart_are_fed_as_text():
    ids = [123_456_789_012, 123_456_789_013, 5]
    column = OneColumn(ids, categorical=True)
    assert column.dtype == object
    column.assert_agrees([*ids, 123_456_789_014], ["123456789012", "123456789013.0", "5", "123456789014"])


def test_codes_that_were_text_stay_text():
    column = OneColumn(["10115", "20095", "10115"], categorical=True)
    assert column.dtype == object
    column.assert_agrees(["20095", "10115.0", "1"])


def test_categories_that_are_dates_are_fed_as_seconds():
    times = pd.Series(np.array([-86_400, 0, 3_600, NAT, 99], "datetime64[s]"))
    column = OneColumn(times[:4], categorical=True)
    assert column.dtype == np.int64
    column.assert_agrees(times, [-86_400, 0, 3_600, NAT, 99])
