"""The inputs of an ONNX export: a model's arrays, or the raw columns of its tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import PyTree, map_named
from fitkit.base.warner import WARNING_NAMES, Warner
from fitkit.prepare.tables.rows import read_rows
from fitkit.runtime.prepared import prepared_inputs
from fitkit.shipping.check import MOST_TRIED_ROWS, ExportCheck, Trial
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.guards import refusing_outside
from fitkit.shipping.onnx.tables.features import add_table
from fitkit.shipping.onnx.tables.inputs import raw_inputs
from fitkit.shipping.onnx.values import ROWS, working_dtype
from fitkit.shipping.package import BatchFunction, Package


@dataclass(frozen=True, eq=False)
class Inputs:
    """A graph's inputs, and how they lead to the model.

    Attributes:
        function: The model, as a function of a batch like `specs`.
        specs: The shapes and types of a batch.
        values: The names of the graph's values that hold such a batch.
        described: What the metadata says of each input.
        check: The comparison with `predict`.
        feed: Returns the rows of one of its trials as the graph takes them.
    """

    function: BatchFunction
    specs: PyTree
    values: PyTree
    described: list[JsonValue]
    check: ExportCheck
    feed: Callable[[Trial], dict[str, np.ndarray]]


def add_inputs(graph: Graph, package: Package, check: ExportCheck) -> Inputs:
    """Declare the inputs in an empty graph, where no other value can have taken their names."""
    has_tables = package.members[0].table is not None
    return _add_columns(graph, package, check) if has_tables else _add_arrays(graph, package, check)


def name_at(path: jax.tree_util.KeyPath, whole: str) -> str:
    """Return a name for an array in a tree, such as "image" or "x_0". `whole` is the name of the tree."""
    parts = [str(step.key if isinstance(step, jax.tree_util.DictKey) else step.idx) for step in path]
    if not path or not isinstance(path[0], jax.tree_util.DictKey):
        parts.insert(0, whole)
    return _as_name("_".join(parts))


def _add_arrays(graph: Graph, package: Package, check: ExportCheck) -> Inputs:
    leaves = jax.tree.leaves_with_path(package.example)
    specs = [spec for _, spec in leaves]
    dtypes = [_fed_dtype(spec.dtype) for spec in specs]
    names = [
        graph.add_input(name_at(path, "x"), dtype, (ROWS, *spec.shape[1:]))
        for (path, spec), dtype in zip(leaves, dtypes, strict=True)
    ]
    arrays = jax.tree.leaves(map_named(lambda array, _: array, "x", package.example))
    values = []
    for name, array, spec, dtype in zip(names, arrays, specs, dtypes, strict=True):
        is_integer = dtype == np.int64
        values.append(_narrowed(graph, name, spec.dtype, package.facts["id_limits"].get(array)) if is_integer else name)

    def feed(trial: Trial) -> dict[str, np.ndarray]:
        batch = jax.tree.leaves(trial.batch)
        return {name: np.asarray(own, dtype) for name, own, dtype in zip(names, batch, dtypes, strict=True)}

    described = [{"name": name, "array": array} for name, array in zip(names, arrays, strict=True)]
    return Inputs(package.function, package.example, values, described, check, feed)


def _fed_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of an input. Integers are int64, as ONNX's users expect, but for the bytes of images."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.uint8 if dtype == np.uint8 else np.int64)
    return working_dtype(dtype)


def _narrowed(graph: Graph, name: str, dtype: np.dtype, id_limit: int | None) -> str:
    """Return an input of int64 in the type that the model computes with. A value that has no place is refused."""
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if id_limit is None else (-id_limit, id_limit - 1)
    problem = f"The input {name!r} must be from {least} to {most}."
    return graph.cast(refusing_outside(graph, name, least, most, problem), working_dtype(dtype))


def _add_columns(graph: Graph, package: Package, check: ExportCheck) -> Inputs:
    tables = [member.table for member in package.members if member.table is not None]
    given: Any = check.given
    has_targets = isinstance(given, tuple) and len(given) == 2 and not isinstance(given[1], Mapping)
    rows = read_rows(given[0] if has_targets else given, "x")
    inputs = raw_inputs(tables, rows, check.parts.warner)
    names = {column: graph.add_input(_as_name(column), own.example.dtype, (ROWS, 1)) for column, own in inputs.items()}
    values = [add_table(graph, table, inputs, names) for table in tables]

    def function(batches: list[jax.Array]) -> PyTree:
        return package.combine([member.function(own) for member, own in zip(package.members, batches, strict=True)])

    # `predict` is given the numbers that the graph gets, which are rounded to float32.
    tried = np.linspace(0, rows.count - 1, min(rows.count, MOST_TRIED_ROWS)).round().astype(int)
    quiet = replace(check.parts, warner=Warner(WARNING_NAMES))
    prepared = prepared_inputs(quiet, {column: own.cells_at(tried) for column, own in inputs.items()})

    def feed(trial: Trial) -> dict[str, np.ndarray]:
        return {names[column]: own.example[tried[trial.indices]] for column, own in inputs.items()}

    described = [{"name": names[column], "column": column, "kind": own.kind} for column, own in inputs.items()]
    specs = [member.example for member in package.members]
    return Inputs(function, specs, values, described, replace(check, x=prepared.x), feed)


def _as_name(text: str) -> str:
    """Return a text as the name of a value. ONNX takes any that is not empty, but runtimes end it at a null."""
    return text.encode(errors="replace").decode().replace("\0", "?") or "unnamed"
