"""The values that callbacks give to `run.log`, as a history holds and stores them."""

import bisect
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from fitkit.base.jsontext import JsonValue
from fitkit.base.scores import ScoreInfo, ScoreValue, score_from_json, score_to_json

# For each name, its pairs of a step and a value. The steps never decrease, and no list is empty.
LoggedValues: TypeAlias = dict[str, list[tuple[int, ScoreValue]]]

_STEP = itemgetter(0)


def add_values(logged: LoggedValues, step: int, values: Mapping[str, ScoreValue]) -> None:
    """Append the values of one call of `run.log`."""
    for name, value in values.items():
        logged.setdefault(name, []).append((step, value))


def count_values(logged: LoggedValues) -> dict[str, int]:
    """Return how many values each name has. Several may share a step, so only this marks an exact moment."""
    return {name: len(pairs) for name, pairs in logged.items()}


def values_after(logged: LoggedValues, counts: Mapping[str, int]) -> LoggedValues:
    """Return the values that were added after `count_values` returned `counts`."""
    return _without_empty({name: pairs[counts.get(name, 0) :] for name, pairs in logged.items()})


def values_between(
    logged: LoggedValues, first_step: int, last_step: int, counts: Mapping[str, int] | None = None
) -> LoggedValues:
    """Return the values of these steps, both included. With `counts`, leave out those added after it was taken."""
    part = {}
    for name, pairs in logged.items():
        start = bisect.bisect_left(pairs, first_step, key=_STEP)
        stop = bisect.bisect_right(pairs, last_step, key=_STEP)
        if counts is not None:
            stop = min(stop, counts.get(name, 0))
        part[name] = pairs[start:stop]
    return _without_empty(part)


def forget_values_after(logged: LoggedValues, step: int) -> None:
    """Drop the values of steps that have been undone."""
    for name, pairs in list(logged.items()):
        del pairs[bisect.bisect_right(pairs, step, key=_STEP) :]
        if not pairs:
            del logged[name]


def _without_empty(logged: LoggedValues) -> LoggedValues:
    return {name: pairs for name, pairs in logged.items() if pairs}


def show_value(value: ScoreValue) -> str:
    """Return a logged value as text. A whole number, such as a count, has no decimals."""
    if not isinstance(value, str) and value.is_integer() and abs(value) < 1e15:
        return f"{value:,.0f}"
    return ScoreInfo("").show(value)


def values_to_checkpoint(logged: LoggedValues) -> dict[str, Any]:
    """Return each name's steps and values. Numbers become arrays, which are written as blocks of bytes."""
    stored = {}
    for name, pairs in logged.items():
        steps, values = zip(*pairs, strict=True)
        has_text = any(isinstance(value, str) for value in values)
        stored[name] = {"steps": np.array(steps, np.int64), "values": list(values) if has_text else np.array(values)}
    return stored


def values_from_checkpoint(stored: Mapping[str, Any]) -> LoggedValues:
    """Return what `values_to_checkpoint` was given."""
    logged = {}
    for name, columns in stored.items():
        values = columns["values"].tolist() if isinstance(columns["values"], np.ndarray) else columns["values"]
        logged[name] = list(zip(columns["steps"].tolist(), values, strict=True))
    return logged


def joined_values(first: Mapping[str, Any], step: int, rest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `first` before `step`, followed by `rest`. All are in the form that checkpoints hold."""
    joined = values_between(values_from_checkpoint(first), 0, step - 1)
    for name, pairs in values_from_checkpoint(rest).items():
        joined.setdefault(name, []).extend(pairs)
    return values_to_checkpoint(joined)


def values_to_json(logged: LoggedValues) -> dict[str, JsonValue]:
    """Return the values as strict JSON holds them."""
    return {name: [[step, score_to_json(value)] for step, value in pairs] for name, pairs in logged.items()}


def values_from_json(fields: Mapping[str, JsonValue]) -> LoggedValues:
    """Return what `values_to_json` was given."""
    return {name: [(step, score_from_json(value)) for step, value in pairs] for name, pairs in fields.items()}
