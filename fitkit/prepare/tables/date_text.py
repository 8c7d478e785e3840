"""Dates that are written as text, such as "2024-01-31", "31.01.2024", "1/31/2024 2:30 PM" or "31 Jan 2024"."""

import re
from datetime import datetime, time
from typing import Literal

# Which of the two comes first in a date such as 01/02/2024.
DateOrder = Literal["day", "month"]
ORDERS: tuple[DateOrder, ...] = ("day", "month")

_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_WITH_TIME = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.+?)"
    r"(?:,?[ t](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[-+][\d:]+)?)?"
)
_NUMERIC = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})", re.ASCII)
_YEAR_AND_MONTH = re.compile(r"((?:19|20)\d\d)-(\d\d)", re.ASCII)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_NAMED = [
    re.compile(rf"{first}[-/., ]+{second}[-/., ]+(?P<year>\d{{4}}|\d\d)", re.ASCII)
    for first, second in ((_DAY, "(?P<month>[a-z]{3,9})"), ("(?P<month>[a-z]{3,9})", _DAY))
]
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_LONGEST_DATE = 60


def read_date(text: str, order: DateOrder) -> datetime | None:
    """Return the date and time in a text, or None if it holds none. A year of two digits stays below 100."""
    text = text.strip()
    try:
        if _ISO.match(text):
            return datetime.fromisoformat(text)
    except ValueError:
        pass  # It may end in a way that ISO 8601 does not have, such as "PM".
    parts = _WITH_TIME.fullmatch(" ".join(text.lower().split())) if len(text) <= _LONGEST_DATE else None
    day = _year_month_day(parts["date"], order) if parts else None
    if parts is None or day is None:
        return None
    try:
        return datetime.combine(datetime(*day), _time_of_day(parts))
    except ValueError:
        return None


def _year_month_day(text: str, order: DateOrder) -> tuple[int, int, int] | None:
    if numeric := _NUMERIC.fullmatch(text):
        first, mark, second, last = numeric.groups()
        if len(first) == 4:
            return int(first), int(second), int(last)
        if len(last) not in (2, 4):
            return None
        # Nobody writes the month first with dots.
        is_day_first = order == "day" or mark == "."
        return (int(last), int(second), int(first)) if is_day_first else (int(last), int(first), int(second))
    if month := _YEAR_AND_MONTH.fullmatch(text):
        return int(month[1]), int(month[2]), 1
    for pattern in _NAMED:
        if named := pattern.fullmatch(text):
            for number, name in enumerate(_MONTHS, 1):
                if name.startswith(named["month"]):
                    return int(named["year"]), number, int(named["day"])
    return None


def _time_of_day(parts: re.Match[str]) -> time:
    if parts["hour"] is None:
        return time()
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    zone = "Z" if parts["zone"] in ("z", "utc", "gmt") else parts["zone"] or ""
    return time.fromisoformat(f"{hour:02}{parts['rest']}{zone}")
