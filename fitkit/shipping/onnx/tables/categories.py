"""Finding the number of each row's category inside the graph. It is 0 for a rare or an unseen one."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fitkit.prepare.tables.categories import MISSING, CategoryColumn, key_of, spelling_of
from fitkit.prepare.tables.cells import MISSING_MARKS
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.tables.text import add_plain_text, add_whole_numbers, plain_text

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPSET = 2
# Below this, float32 holds every whole number.
EXACT_IN_FLOAT32 = 2**24
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NOT_WHOLE = 10**18
_TRUTHS = {"True": 1.0, "False": 0.0}


def add_lookup(graph: Graph, values: str, numbers: Mapping[Any, int], kind: str) -> str:
    """Return the number of each value, or 0 if it has none. The keys' `kind` is "strings", "floats" or "int64s"."""
    if not numbers:
        return graph.node("ConstantOfShape", graph.node("Shape", values), value=np.array([0]))
    graph.use_domain(_ML_DOMAIN, _ML_OPSET)
    keys = {f"keys_{kind}": list(numbers)}
    return graph.node(
        "LabelEncoder", values, domain=_ML_DOMAIN, values_int64s=list(numbers.values()), default_int64=0, **keys
    )


def number_of_a_gap(column: CategoryColumn) -> int:
    """Return the number of the category of the rows that have no value, or 0 if there is none."""
    return column.categories.index(MISSING) + 1 if MISSING in column.categories else 0


def add_numbers_of_texts(graph: Graph, texts: str, column: CategoryColumn, seen: Iterable[str]) -> str:
    """Return the number of each text's category. The spellings in `seen` are matched, however unusual they are."""
    by_key = {key_of(spelling): number for number, spelling in enumerate(column.categories, 1)}
    spellings = {*column.categories, *seen, *MISSING_MARKS, "true", "false"}
    for spelling in column.categories:
        spellings.update(_other_spellings(spelling))
    numbers = {
        spelling: by_key[key]
        for spelling in sorted(spellings)
        if (key := key_of(spelling)) in by_key and _is_utf8(spelling)
    }

    by_plain_text = {plain_text(spelling): number for spelling, number in numbers.items()}
    plain = add_plain_text(graph, texts, max([1, *(text.count(" ") for text in by_plain_text)]))
    found = [add_lookup(graph, plain, by_plain_text, "strings")]
    # A text of very many words or lines may not come out plain, so it is also looked up as it stands.
    if several_words := {text: number for text, number in numbers.items() if plain_text(text).count(" ") > 1}:
        found.append(add_lookup(graph, texts, several_words, "strings"))
    if whole := {int(key): number for key, number in by_key.items() if _WHOLE.fullmatch(key)}:
        found.append(add_lookup(graph, add_whole_numbers(graph, plain, _NOT_WHOLE), whole, "int64s"))
    return graph.node("Max", *found)


def numbers_by_float(column: CategoryColumn) -> dict[float, int] | None:
    """Return the categories' numbers by float32 value, or None unless float32 tells all the categories apart."""
    numbers: dict[float, int] = {}
    # A rare category must not be taken for its neighbour either.
    for spelling, number in _with_numbers(column):
        floats = _floats_spelled(spelling)
        if floats is None or not numbers.keys().isdisjoint(floats):
            return None
        numbers.update(dict.fromkeys(floats, number))
    return numbers


def numbers_by_second(column: CategoryColumn) -> dict[int, int] | None:
    """Return the categories' numbers by seconds since 1970, or None unless all the categories are dates."""
    numbers = {}
    for spelling, number in _with_numbers(column):
        try:
            moment = datetime.fromisoformat(spelling)
        except ValueError:
            return None
        if spelling_of(moment.replace(tzinfo=None, microsecond=0)) != spelling:
            return None
        numbers[int(moment.replace(tzinfo=UTC).timestamp())] = number
    return numbers


def _with_numbers(column: CategoryColumn) -> list[tuple[str, int]]:
    """Return each category but the gap, with its number."""
    pairs = [(spelling, number) for number, spelling in enumerate(column.categories, 1)]
    pairs += [(spelling, 0) for spelling in column.rare]
    return [(spelling, number) for spelling, number in pairs if spelling != MISSING]


def _floats_spelled(spelling: str) -> list[float] | None:
    """Return each float32 that a number with this spelling may have been rounded to, or None if it spells none."""
    if spelling in _TRUTHS:
        return [_TRUTHS[spelling]]
    try:
        value = float(spelling)
    except ValueError:
        return None
    if spelling_of(value) != spelling or abs(value) >= EXACT_IN_FLOAT32:
        return None
    if value.is_integer():
        return [value]
    # The spelling has 7 digits, and stands for all numbers that round to them.
    half_a_digit = 0.5 * 10.0 ** (int(f"{value:e}".split("e")[1]) - 6)
    floats = [np.float32(value - half_a_digit)]
    while floats[-1] < np.float32(value + half_a_digit):
        floats.append(np.nextafter(floats[-1], np.float32(np.inf)))
    return [float(own) for own in floats]


def _other_spellings(spelling: str) -> set[str]:
    """Return likely spellings of a category that the graph cannot derive. Some may be of another category."""
    key = key_of(spelling)
    if spelling.isascii():
        return {key, f"{key}.0", f"{key}0", f"{key}00"} if key[-1:].isdigit() else set()
    cases = {case(text) for text in (spelling, key) for case in (str, str.lower, str.upper, str.title, str.capitalize)}
    return cases | {unicodedata.normalize("NFD", text) for text in cases}


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
