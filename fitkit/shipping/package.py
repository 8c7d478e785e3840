"""The description of a model or an ensemble from which an export of any format is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax

from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import PyTree
from fitkit.prepare.tables.side_by_side import inputs_by_table
from fitkit.prepare.tables.table import Table

# A pure JAX function from a batch to its outputs. Both are arrays, or arrays in plain tuples, lists and dicts.
BatchFunction: TypeAlias = Callable[[PyTree], PyTree]


@dataclass(frozen=True, eq=False)
class Member:
    """One of the models in an export.

    Attributes:
        function: Its `predict` for one batch, with the weights built in. It does what an `fk.Standardize` does, and
            returns the target's units.
        example: The shapes and types of a batch of two rows that `function` takes.
        table: If the model has an `fk.Table`, that. `function` then takes `table.transform(rows)`.
    """

    function: BatchFunction
    example: PyTree
    table: Table | None


@dataclass(frozen=True, eq=False)
class Package:
    """All that an export holds.

    Attributes:
        members: The one model, or those of an ensemble. Either all have a table or none has.
        combine: A pure JAX function from the members' outputs to those of the whole.
        example: The shapes and types of a batch of two rows that `function` takes. If the members' tables differ, a
            row is the floats of all of them, side by side.
        facts: What is known about the inputs and outputs, as JSON values. docs/formats.md lists the fields.
    """

    members: tuple[Member, ...]
    combine: Callable[[Sequence[PyTree]], PyTree]
    example: PyTree
    facts: dict[str, JsonValue]

    def function(self, batch: PyTree) -> PyTree:
        """Return the outputs of the whole for a batch like `example`."""
        inputs = inputs_by_table([member.table for member in self.members], batch)
        return self.combine([member.function(own) for member, own in zip(self.members, inputs, strict=True)])


def row_by_row(function: BatchFunction) -> BatchFunction:
    """Return a function that gives each row to `function` alone, for a model that needs `len(x)` as a Python number."""

    def one_row(row: PyTree) -> PyTree:
        outputs = function(jax.tree.map(lambda array: array[None], row))
        return jax.tree.map(lambda array: array[0], outputs)

    return lambda batch: jax.vmap(one_row)(batch)
