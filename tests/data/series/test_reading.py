"""A series as people have it: in each kind of frame, with each kind of time stamp, and with the usual flaws."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fitkit as fk

VALUES = np.random.default_rng(0).normal(size=(30, 2))
DAYS = pd.date_range("2024-03-11", periods=30)
FRAME = pd.DataFrame({"load": VALUES[:, 0], "day": DAYS, "heat": VALUES[:, 1]})
CSV = FRAME.to_csv(index=False)


def windows(series, **options):
    return fk.Dataset.from_series(series, window=3, **options)


def stamped(times):
    return pd.Series(np.cos(np.arange(len(times))), times)


FORMS = {
    "column": lambda: FRAME,
    "index": lambda: FRAME.set_index("day"),
    "both": lambda: FRAME.set_index("day", drop=False),
    "periods": lambda: FRAME.set_index("day").to_period(),
    "column of periods": lambda: FRAME.assign(day=DAYS.to_period()),
    "dates": lambda: FRAME.assign(day=DAYS.date),
    "zone": lambda: FRAME.assign(day=DAYS.tz_localize("Europe/Berlin")),
    "nullable": lambda: FRAME.convert_dtypes(),
    "text": lambda: pd.read_csv(io.StringIO(CSV)),
    "text index": lambda: pd.read_csv(io.StringIO(CSV), index_col="day"),
    "text with offsets": lambda: FRAME.assign(day=DAYS.tz_localize("Europe/Berlin").map(str)),
    "slashes": lambda: FRAME.assign(day=DAYS.strftime("%Y/%m/%d")),
    "polars": lambda: pl.read_csv(CSV.encode(), try_parse_dates=True),
    "polars text": lambda: pl.read_csv(CSV.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_windows(form):
    data = windows(FORMS[form](), target="heat")
    expected = windows(VALUES, target=1)
    np.testing.assert_allclose(data.x, expected.x)
    np.testing.assert_allclose(data.y, expected.y)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_its_time_stamps_checked(form):
    with pytest.raises(fk.DataError, match="not sorted"):
        windows(FORMS[form]()[::-1])


@pytest.mark.slow
def test_an_arrow_table_is_read_and_checked():
    import pyarrow as pa

    table = pa.table({"day": pa.array(DAYS.date), "load": VALUES[:, 0]})
    assert windows(table).x[0].ravel().tolist() == VALUES[:3, 0].tolist()
    with pytest.warns(fk.FitWarning, match="missing"):
        windows(table.take([0, 1, 2, 3, 9, 10]))


@pytest.mark.parametrize("zone", [None, "Europe/London", "Asia/Tokyo"])
@pytest.mark.parametrize("step", ["15min", "h", "D", "B", "W", "MS", "ME", "BME", "QS", "YE"])
def test_calendar_steps_are_regular_until_one_is_missing(step, zone):
    times = pd.date_range("2024-03-20", periods=40, freq=step, tz=zone)
    windows(stamped(times))
    with pytest.warns(fk.FitWarning, match=r"about 1 step in 1 gap.*\(row 6\) and .*\(row 7\)"):
        windows(stamped(times.delete(7)))


def test_months_as_text_and_named_years_are_time_stamps():
    for times in (pd.period_range("1990-01", periods=20, freq="M").astype(str), pd.RangeIndex(1990, 2010, name="Year")):
        windows(stamped(times))
        with pytest.warns(fk.FitWarning, match="about 2 steps in 1 gap"):
            windows(stamped(times.delete([4, 5])))


def test_a_jittering_clock_is_regular_but_an_extra_reading_is_not():
    times = pd.to_timedelta(np.arange(30) + 0.1 * VALUES[:, 0].clip(-1, 1), "s")
    windows(stamped(times))
    with pytest.warns(fk.FitWarning, match="irregular"):
        windows(stamped(DAYS.insert(5, DAYS[4] + datetime.timedelta(hours=2))))


def test_a_number_that_is_the_time_is_told():
    with pytest.warns(fk.FitWarning, match=r"'time' seems to be the time.*set_index"):
        windows(pd.DataFrame({"time": 1949 + np.arange(30) / 12, "value": VALUES[:, 0]}))


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (pd.concat([FRAME, FRAME]), r"repeated in 30 rows: 2024-03-11 \(row 0\) comes again at row 30.*pivot"),
        (FRAME.iloc[[0, 2, 1, 3, 4]], r"2024-03-12 \(row 2\) follows 2024-03-13 \(row 1\)"),
        (FRAME.assign(day=DAYS.where(DAYS[4] != DAYS)), "stamp in the column 'day' is missing at row 4"),
        (pd.read_csv(io.StringIO(CSV + ",,\n")), "missing at row 30.*blank line"),
        (FRAME.assign(day=DAYS.strftime("%d.%m.%Y")), "'11.03.2024' at row 0.*pd.to_datetime"),
        (FRAME.assign(day=DAYS.strftime("%b %d, %Y")), "'Mar 11, 2024' at row 0.*pd.to_datetime"),
        (FRAME.assign(sent=DAYS.shift(1)), "the column 'day' and in the column 'sent'"),
        (FRAME[["day"]], "only times"),
        (FRAME.assign(heat=FRAME["heat"].mask(FRAME.index == 2)), r"NaN at 2024-03-13 \(row 2\), column 'heat'.*ffill"),
        (FRAME.assign(note=np.nan), "column 'note', and that whole column is empty"),
        (FRAME.assign(shop="north"), "'north' at row 0, column 'shop'"),
        (pd.read_csv(io.StringIO(FRAME.to_csv(index=False, sep=";"))), "another separator"),
        (pd.read_csv(io.StringIO(FRAME.set_index("day").to_csv(sep=";", decimal=","))), "another separator"),
        (pd.read_csv(io.StringIO(FRAME.to_csv(index=False, sep=";", decimal=",")), sep=";"), "decimal comma"),
        ([1.0, 2.0, np.inf, 4.0, 5.0], "infinite value"),
    ],
)
def test_a_flaw_is_refused_with_its_place_and_its_fix(series, message):
    with pytest.raises(fk.DataError, match=message):
        windows(series)


def test_an_unknown_target_gets_the_nearest_names():
    with pytest.raises(ValueError, match=r"Unknown target 'Heat'.*first: 'heat'"):
        windows(FRAME, target="Heat")
