"""What `Table.transform` computes, as nodes of the graph."""

from collections.abc import Mapping

import numpy as np

from fitkit.prepare.tables.categories import CategoryColumn
from fitkit.prepare.tables.dates import DateColumn
from fitkit.prepare.tables.numbers import NumberColumn
from fitkit.prepare.tables.scaling import LARGEST_SCALED, LIMIT
from fitkit.prepare.tables.table import Table, layout
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.guards import refusing, refusing_outside
from fitkit.shipping.onnx.tables.categories import (
    add_lookup,
    add_numbers_of_texts,
    number_of_a_gap,
    numbers_by_float,
    numbers_by_second,
)
from fitkit.shipping.onnx.tables.inputs import MISSING_DATE, RawInput

# NaT as an integer, and what is left of it once ms, us or ns have been divided down to seconds.
_MISSING_DATES = {MISSING_DATE // 1000**power: 1 for power in range(4)}
# The years 1 to 9999.
_FIRST_SECOND = -62_135_596_800
_LAST_SECOND = 253_402_300_799


def add_table(graph: Graph, table: Table, inputs: Mapping[str, RawInput], names: Mapping[str, str]) -> str:
    """Return the name of the prepared rows, which are float32 of shape (rows, `table.width`).

    Args:
        graph: The graph to add to.
        table: What was learned.
        inputs: How the graph takes each raw column, by the column's name.
        names: The name of each raw column's input in the graph.
    """
    floats: list[str] = []
    for column, _ in layout(table):
        values = names[column.name]
        if isinstance(column, NumberColumn):
            floats += _number_floats(graph, column, values)
        elif isinstance(column, DateColumn):
            floats += _date_floats(graph, column, values)
        elif column.width:
            numbers = _category_numbers(graph, column, values, inputs[column.name])
            floats.append(graph.node("Gather", column.codebook, graph.node("Squeeze", numbers, np.array([1]))))
    return graph.node("Concat", *floats, axis=1)


def _number_floats(graph: Graph, column: NumberColumn, values: str) -> list[str]:
    problem = f"The input {column.name!r} is infinite, but must be finite, or NaN if it is missing."
    values = refusing(graph, values, np.float32, graph.node("IsInf", values), problem)
    gaps = graph.node("IsNaN", values)
    floats = [_scaled(graph, values, column.center, column.scale)]
    return _with_gaps(graph, floats, gaps, column.has_flag)


def _date_floats(graph: Graph, column: DateColumn, values: str) -> list[str]:
    seconds, gaps = _seconds_and_gaps(graph, values, column.name)
    floats = [_scaled(graph, seconds, column.center, column.scale)]
    for period in column.periods:
        within = graph.cast(graph.node("Mod", seconds, np.int64(period)), np.float64)
        angle = graph.cast(graph.node("Mul", within, np.float64(2 * np.pi / period)), np.float32)
        floats += [graph.node("Sin", angle), graph.node("Cos", angle)]
    return _with_gaps(graph, floats, gaps, column.has_flag)


def _category_numbers(graph: Graph, column: CategoryColumn, values: str, raw: RawInput) -> str:
    if raw.kind == "text":
        return add_numbers_of_texts(graph, values, column, raw.example.flat)
    if raw.kind == "number":
        gaps = graph.node("IsNaN", values)
        numbers = add_lookup(graph, values, numbers_by_float(column) or {}, "floats")
    else:
        seconds, gaps = _seconds_and_gaps(graph, values, column.name)
        numbers = add_lookup(graph, seconds, numbers_by_second(column) or {}, "int64s")
    return graph.node("Where", gaps, np.int64(number_of_a_gap(column)), numbers)


def _seconds_and_gaps(graph: Graph, values: str, name: str) -> tuple[str, str]:
    """Return the seconds with 0 for a gap, and where the gaps are."""
    gaps = graph.cast(add_lookup(graph, values, _MISSING_DATES, "int64s"), np.bool_)
    seconds = graph.node("Where", gaps, np.int64(0), values)
    problem = f"The input {name!r} is outside the years 1 to 9999. It must be in seconds since 1970, not ms, us or ns."
    return refusing_outside(graph, seconds, _FIRST_SECOND, _LAST_SECOND, problem), gaps


def _scaled(graph: Graph, values: str, center: float, scale: float) -> str:
    """Return what `scaling.scaled` does. As there, a large centre is subtracted in float64."""
    centered = graph.node("Sub", graph.cast(values, np.float64), np.float64(center))
    z = graph.node("Div", centered, np.float64(scale))
    z = graph.cast(graph.node("Clip", z, np.float64(-LARGEST_SCALED), np.float64(LARGEST_SCALED)), np.float32)
    share = graph.node("Div", z, np.float32(LIMIT))
    return graph.node("Div", z, graph.node("Sqrt", graph.node("Add", graph.node("Mul", share, share), np.float32(1))))


def _with_gaps(graph: Graph, floats: list[str], gaps: str, has_flag: bool) -> list[str]:
    filled = [graph.node("Where", gaps, np.float32(0), own) for own in floats]
    return [*filled, graph.cast(gaps, np.float32)] if has_flag else filled
