"""The tables of an ensemble's members, which have learned from different rows, as one preparation."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.data.dataset import Dataset, with_index, with_sorted_classes
from fitkit.data.labels import Classes
from fitkit.prepare import base
from fitkit.prepare.base import Preparation, TargetScale
from fitkit.prepare.tables.table import Table


class TablesSideBySide(Preparation):
    """Turns a raw row into the floats of each table, one after another.

    Args:
        tables: Tables with the same target.
        classes: The classes that any of them knows, or None if the target is a quantity.
    """

    _kind = "tables"
    _version = 1
    _has_flat_target = True

    def __init__(self, tables: Sequence[Table], classes: Classes | None) -> None:
        self.tables = tuple(tables)
        self.classes = classes
        # The first table also reads the targets, so it must know every class.
        first = base.to_json(tables[0])
        if classes is not None:
            first = {**first, "target": {**first["target"], "classes": list(classes)}}
        self._first = base.from_json(first)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the raw columns that new rows must have."""
        return tuple(dict.fromkeys(name for table in self.tables for name in table.columns))

    def _prepare(self, data: object, what: str, warner: Warner) -> Dataset:
        return self._joined(data, what, warner, inputs_only=False)

    def _prepare_inputs(self, data: object, what: str, warner: Warner) -> Dataset:
        return self._joined(data, what, warner, inputs_only=True)

    def _joined(self, data: object, what: str, warner: Warner, *, inputs_only: bool) -> Dataset:
        held = _HeldWarnings()
        first = base.prepare(self._first, data, what, held, inputs_only=inputs_only)
        assert isinstance(first, Dataset)
        x = np.empty((len(first), self._widths()["x"]), np.float32)
        start = 0
        for table in self.tables:
            own = base.prepare(table, data, what, held, inputs_only=True) if start else first
            assert isinstance(own, Dataset)
            x[:, start : start + table.width] = own.x
            start += table.width
        for (name, column), messages in held.messages.items():
            # A category that one fold lacked is still known to the ensemble.
            if len(messages) >= sum(column in table.columns for table in self.tables):
                warner.warn(name, messages[0], subject=column)
        joined = Dataset(x, first.y, weights=first.weights, classes=None if first.y is None else self.classes)
        return with_index(with_sorted_classes(joined), first.index)

    def _to_fields(self) -> dict[str, JsonValue]:
        return {"tables": [base.to_json(table) for table in self.tables], "classes": self.classes}

    @classmethod
    def _from_fields(cls, fields: dict[str, JsonValue]) -> Self:
        tables = [table for table in map(base.from_json, fields["tables"]) if isinstance(table, Table)]
        return cls(tables, None if fields["classes"] is None else tuple(fields["classes"]))

    def _widths(self) -> dict[str, int]:
        return {"x": sum(table.width for table in self.tables)}

    def _target_scales(self) -> dict[str, TargetScale]:
        return base.target_scales_of(self._first)

    def _target_classes(self) -> tuple[JsonValue, ...] | None:
        return self.classes


class _HeldWarnings(Warner):
    """Collects warnings by their name and subject, in place of giving them."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[tuple[str, str], list[str]] = {}

    def warn(self, name: str, message: str, subject: str = "") -> None:
        self.messages.setdefault((name, subject), []).append(message)


def as_one_preparation(tables: Sequence[Table], classes: Classes | None) -> Table | TablesSideBySide:
    """Return what prepares raw rows for models with these tables. If the tables are all alike, one serves."""
    return tables[0] if _are_alike(tables) else TablesSideBySide(tables, classes)


def inputs_by_table(tables: Sequence[Table | None], x: PyTree) -> list[PyTree]:
    """Return each model's part of the inputs that `as_one_preparation` gives. Models with no table get all of them."""
    present = [table for table in tables if table is not None]
    if _are_alike(present):
        return [x] * len(tables)
    ends = np.cumsum([table.width for table in present]).tolist()
    return [x[:, end - table.width : end] for table, end in zip(present, ends, strict=True)]


def _are_alike(tables: Sequence[Table]) -> bool:
    return len(set(map(base.describe, tables))) <= 1
