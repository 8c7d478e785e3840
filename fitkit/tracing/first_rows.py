"""Proving that a program gives the first rows of a batch the very results that it gives a batch of those rows alone.

The traces for the two sizes are walked side by side. A value either has the same shape in both, and is then the same;
or it is longer along one axis, on which each row has a block of its own. Each operation must keep that so. Unlike
`rows.py`, which looks for mistakes, this takes whatever it does not know for a dependence.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from fitkit.tracing.dataflow import Graph, Node
from fitkit.tracing.rows import CUMULATIVE, ELEMENTWISE, REDUCTIONS, WINDOWS

# These parameters only restate the shape of the result.
_SHAPES = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
}
_SETTINGS_OF_A_SCAN = ("length", "reverse")
# The operations that work along some axes and leave the others alone, with the parameter that names those axes.
_ALONG_AXES = {
    **dict.fromkeys(REDUCTIONS, "axes"),
    **dict.fromkeys([*CUMULATIVE, "split", "unstack"], "axis"),
    **dict.fromkeys(["concatenate", "sort"], "dimension"),
    **dict.fromkeys(["rev", "squeeze"], "dimensions"),
}


def rows_stand_alone(
    full: Graph, short: Graph, results: Sequence[tuple[Node, Node]], rows: int, short_rows: int
) -> bool:
    """Return whether each row's results depend on neither the other rows, nor their number, nor its place among them.

    Random numbers that are drawn for each row depend on its place, so a copy of a row would not compute the same.

    Args:
        full: The trace for `rows` rows.
        short: The trace of the same function for `short_rows` rows, which are fewer.
        results: The values in question, each as it is in `full` and in `short`.
        rows: The number of rows in the first trace.
        short_rows: The number of rows in the second trace.
    """
    inputs = set(zip(full.inputs, short.inputs, strict=True))
    pairs = set(results)
    pending = list(pairs)
    while pending:
        node, twin = pending.pop()
        if not (_differ_only_in_rows(node, twin, rows, short_rows) and _is_same_operation(node, twin)):
            return False
        if not ((node, twin) in inputs if node.op == "input" else _keeps_rows_apart(node, twin)):
            return False
        new = set(zip(node.inputs, twin.inputs, strict=True)) - pairs
        pairs |= new
        pending += new
    return True


def _row_axis(node: Node, twin: Node) -> int | None:
    sizes = enumerate(zip(node.shape, twin.shape, strict=False))
    return next((axis for axis, (size, short_size) in sizes if size != short_size), None)


def _differ_only_in_rows(node: Node, twin: Node, rows: int, short_rows: int) -> bool:
    axis = _row_axis(node, twin)
    if axis is None:
        return node.type == twin.type
    block, rest = divmod(node.shape[axis], rows)
    expected = (*node.shape[:axis], block * short_rows, *node.shape[axis + 1 :])
    return not rest and twin.shape == expected and node.type.dtype == twin.type.dtype


def _is_same_operation(node: Node, twin: Node) -> bool:
    if (node.op, len(node.inputs), node.place) != (twin.op, len(twin.inputs), twin.place):
        return False
    if node.op == "constant":
        return node.value is not None and _is_same_constant(node.value, twin.value)
    names = _SETTINGS_OF_A_SCAN if node.op == "merge" else {*node.params, *twin.params} - {_SHAPES.get(node.op, "")}
    return all(_is_same_setting(node.params.get(name), twin.params.get(name)) for name in names)


def _is_same_constant(first: Any, second: Any) -> bool:
    if first is second:
        return True
    is_key = isinstance(first, jax.Array) and jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key)
    return not is_key and np.asarray(first).tobytes() == np.asarray(second).tobytes()


def _is_same_setting(first: Any, second: Any) -> bool:
    return first is second or (not isinstance(first, np.ndarray | jax.Array) and first == second)


def _keeps_rows_apart(node: Node, twin: Node) -> bool:
    """Return whether an operation computes each row's block of its result from that row's blocks alone."""
    axis = _row_axis(node, twin)
    axes = [_row_axis(operand, other) for operand, other in zip(node.inputs, twin.inputs, strict=True)]
    with_rows = [(operand, own) for operand, own in zip(node.inputs, axes, strict=True) if own is not None]
    if axis is None:
        return not with_rows
    if not with_rows:
        return node.op == "broadcast_in_dim" or (node.op == "iota" and node.params["dimension"] != axis)
    op = node.op
    params = node.params
    if op == "reshape":
        ((operand, own),) = with_rows
        return params["dimensions"] is None and math.prod(operand.shape[:own]) == math.prod(node.shape[:axis])
    if any(operand.shape[own] != node.shape[axis] for operand, own in with_rows):
        return False
    if op in ELEMENTWISE or op in ("broadcast_in_dim", "transpose", "stack", "custom_derivative"):
        return True
    if op in _ALONG_AXES:
        return _avoids(axes, np.atleast_1d(params[_ALONG_AXES[op]]).tolist())
    if op == "merge":  # A scan takes off or adds a first axis.
        return all(len(operand.shape) - own == len(node.shape) - axis for operand, own in with_rows)
    if op == "dot_general":
        contracted, _ = params["dimension_numbers"]
        return axes[0] not in contracted[0] and axes[1] not in contracted[1]
    if op == "gather":
        return _gathers_within_rows(node, twin, *axes)
    if op == "conv_general_dilated":
        return axes == [params["dimension_numbers"].lhs_spec[0], None] and params["batch_group_count"] == 1
    if axes[0] != axis or len(with_rows) > 1:
        return False
    if op in WINDOWS:
        steps = [params[name][axis] for name in ("window_dimensions", "window_strides", "base_dilation")]
        return steps == [1, 1, 1] and not any(params["padding"][axis])
    if op == "pad":
        return not any(params["padding_config"][axis])
    return op in ("slice", "dynamic_slice")  # It has kept the whole axis.


def _avoids(axes: Sequence[int | None], others: Collection[int]) -> bool:
    return not any(axis in others for axis in axes)


def _gathers_within_rows(node: Node, twin: Node, table_axis: int | None, index_axis: int | None) -> bool:
    table, indices = node.inputs
    numbers = node.params["dimension_numbers"]
    sizes = list(zip(node.params["slice_sizes"], twin.params["slice_sizes"], strict=True))
    if any(size != short_size for axis, (size, short_size) in enumerate(sizes) if axis != table_axis):
        return False
    if index_axis == len(indices.shape) - 1 or table_axis in numbers.start_index_map:
        return False
    if table_axis is None or table_axis in numbers.operand_batching_dims:
        return True
    return sizes[table_axis] == (table.shape[table_axis], twin.inputs[0].shape[table_axis])
