"""The time stamps of a series: recognizing them, and checking that they rise in equal steps."""

import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.base.text import counted
from fitkit.data.frames import DATE_PATTERN, is_missing
from fitkit.errors import DataError, warn

_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LOOKS_LIKE_A_DATE = re.compile(
    rf"{DATE_PATTERN}|\d{{4}}[-/]\d\d|\d\d/\d{{4}}|\d{{4}}[- ]?[QW]\d\d?|\d\d?:\d\d.*"
    rf"|\d+[-. ]+{_MONTH_NAME}\b.*|(\w+, )?{_MONTH_NAME}[-. ]+\d.*",
    re.IGNORECASE,
)
_YEAR_AND_MONTH = re.compile(r"\d{4}-\d\d")
_DAY = np.timedelta64(1, "D")
# A step may differ from the usual one by less than this factor, which allows for the lengths of months, for summer
# time and for the jitter of a sensor's clock.
_STEP_TOLERANCE = 1.5


class TimeStamps(NamedTuple):
    """The time of each row of a series.

    Attributes:
        name: Where they are from, in words, such as "the column 'date'".
        times: Dates, durations or numbers. Dates that had a time zone are in UTC.
        given: The stamps as the user knows them, for messages.
    """

    name: str
    times: np.ndarray
    given: Sequence[object]

    def describe(self, row: int) -> str:
        """Return one stamp with its row, such as "2024-01-31 (row 30)"."""
        text = re.sub(r"[T ]00:00:00(\.0+)?$|\.0+$", "", str(self.given[row]))
        return f"{text} (row {row})"


def as_time_stamps(name: str, values: Any) -> TimeStamps | None:
    """Return a column or an index as time stamps, or None if it holds neither dates nor durations."""
    if hasattr(values, "to_timestamp") and hasattr(values, "start_time"):  # The periods of pandas.
        return TimeStamps(name, np.asarray(values.to_timestamp()), values)
    if getattr(values, "tz", None) is not None:
        return TimeStamps(name, np.asarray(values.tz_convert(None)), values)
    array = np.asarray(values)
    if array.dtype.kind in "Mm":
        return TimeStamps(name, array, values)
    if array.dtype.kind not in "OUT":
        return None
    first = next((value for value in array if not is_missing(value)), None)
    is_date_text = isinstance(first, str) and _LOOKS_LIKE_A_DATE.fullmatch(first.strip())
    if not (is_date_text or isinstance(first, datetime.date) or hasattr(first, "start_time")):
        return None
    moments = [_as_moment(name, row, value) for row, value in enumerate(array.tolist())]
    return TimeStamps(name, np.array(moments, "datetime64[us]"), values)


def _as_moment(name: str, row: int, value: Any) -> datetime.date | None:
    """Return a date, a pandas period or ISO text as a date or a time without a zone, or None if it is missing."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return None
    moment = getattr(value, "start_time", value)
    if not isinstance(moment, datetime.date):
        text = str(value).strip().replace("/", "-")
        try:
            moment = datetime.datetime.fromisoformat(f"{text}-01" if _YEAR_AND_MONTH.fullmatch(text) else text)
        except ValueError:
            raise DataError(
                f"The time stamps in {name} are text, and {str(value)[:80]!r} at row {row} is not a date in the ISO "
                'order, such as "2024-01-31" or "2024-01-31 18:30". Convert them first, with pd.to_datetime(..., '
                "format=...) or in Polars .str.to_datetime(format); or drop that row if it is a note."
            ) from None
    if isinstance(moment, datetime.datetime) and moment.tzinfo is not None:
        return moment.astimezone(datetime.UTC).replace(tzinfo=None)
    return moment


def check_time_stamps(stamps: TimeStamps) -> None:
    """Raise a DataError for stamps that are empty, repeated or out of order, and warn of uneven steps."""
    times = stamps.times
    if (is_empty := times != times).any():
        raise DataError(
            f"The time stamp in {stamps.name} is missing at row {is_empty.argmax()}. Fill it in, or drop the row if "
            "it is from a blank line or a note in the file."
        )
    if not (times[1:] > times[:-1]).all():
        raise _disorder_error(stamps)
    if len(times) > 2:
        _warn_of_uneven_steps(stamps)


def _disorder_error(stamps: TimeStamps) -> DataError:
    times = stamps.times
    order = np.argsort(times, kind="stable")
    is_repeat = times[order[1:]] == times[order[:-1]]
    if is_repeat.any():
        place = is_repeat.argmax()
        return DataError(
            f"The time stamps in {stamps.name} are repeated in {counted(int(is_repeat.sum()), 'row')}: "
            f"{stamps.describe(order[place])} comes again at row {order[place + 1]}. A series needs one row for each "
            "time, so drop or average the duplicates. If the frame holds several series, choose one, or pivot them "
            "into columns. If the clocks went back, give the stamps their time zone."
        )
    row = int((times[1:] < times[:-1]).argmax())
    return DataError(
        f"The time stamps in {stamps.name} are not sorted: {stamps.describe(row + 1)} follows {stamps.describe(row)}. "
        "Sort the rows by time, oldest first. If the stamps were parsed from text, check that day and month were not "
        "swapped."
    )


def _warn_of_uneven_steps(stamps: TimeStamps) -> None:
    steps = _relative_steps(stamps.times)
    consequence = "Windows count rows, so those that span such a place are out of step."
    way_out = "If the rows are to count as consecutive, as trading days do, leave the time stamps out."
    if (is_long := steps >= _STEP_TOLERANCE).any():
        row = int(is_long.argmax())
        missing = int((np.rint(steps[is_long]) - 1).sum())
        warn(
            f"Time stamps are missing from {stamps.name}: about {counted(missing, 'step')} in "
            f"{counted(int(is_long.sum()), 'gap')}, the first between {stamps.describe(row)} and "
            f"{stamps.describe(row + 1)}. {consequence} Add the rows and fill them, as with "
            f".asfreq(step).interpolate() in pandas or .upsample() in Polars. {way_out}"
        )
    elif (is_short := steps <= 1 / _STEP_TOLERANCE).any():
        row = int(is_short.argmax())
        warn(
            f"The time stamps in {stamps.name} are irregular: {stamps.describe(row)} and {stamps.describe(row + 1)} "
            f"are closer than the others. {consequence} Resample the series to one step. {way_out}"
        )


def _relative_steps(times: np.ndarray) -> np.ndarray:
    """Return the steps between rising times, as multiples of the usual one. Weekends that have no rows do not count."""
    if times.dtype.kind == "M":
        times = times.astype(np.result_type(times.dtype, "datetime64[D]"))
    steps = np.diff(times)
    middle = (len(steps) - 1) // 2
    usual = np.partition(steps, middle)[middle]
    if times.dtype.kind == "M" and abs(usual / _DAY - 1) < 0.1:
        days = times[0].astype("datetime64[D]") + np.rint((times - times[0]) / _DAY).astype("timedelta64[D]")
        # In UTC, a local midnight may lie on the day before.
        for local_days in (days, days + _DAY):
            if np.is_busday(local_days).all():
                return np.busday_count(local_days[:-1], local_days[1:])
    return steps / usual
