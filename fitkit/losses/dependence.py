"""Asking the trace of a user's loss or metric whether its value depends on how the rows are cut into batches."""

from collections.abc import Collection
from typing import NamedTuple

import jax

from fitkit.base.trees import PyTree
from fitkit.losses.rowwise import RowFunction
from fitkit.losses.sums import count_of, with_row_count
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants, graph_of
from fitkit.tracing.eager import is_eager
from fitkit.tracing.rows import Mixing, follow_rows


class Dependence(NamedTuple):
    """How the value of a function depends on the rows of a batch.

    Attributes:
        mixing: How it combines them.
        compares_rows: Whether it looks at every pair of rows, as contrastive and ranking losses do.
    """

    mixing: Mixing
    compares_rows: bool = False

    @property
    def needs_the_batch(self) -> bool:
        """Whether its mean over a set is known to change with the batch size."""
        return self.mixing not in (Mixing.NONE, Mixing.MEAN, Mixing.UNKNOWN)


def dependence_of(function: RowFunction, outputs: PyTree, targets: PyTree) -> Dependence:
    """Return how `function`, which returns one array, combines the rows of a batch of these shapes."""
    if is_eager():  # A debugger is to meet real values only.
        return Dependence(Mixing.UNKNOWN)
    try:
        rows = max(2, count_of(outputs))
        graph = _graph_for(function, outputs, targets, rows)
        if _result_of(graph, per_size=()).mixing is Mixing.NONE:
            return Dependence(Mixing.NONE)
        larger = _graph_for(function, outputs, targets, 2 * rows)
    except Exception:  # The function is written for one batch size. The step itself reports any other failure.
        return Dependence(Mixing.UNKNOWN)
    has_same_steps = [node.op for node in graph.nodes] == [node.op for node in larger.nodes]
    per_size = _values_that_follow_the_size(graph, larger) if has_same_steps else set(graph.nodes)
    return _result_of(graph, per_size)


def _result_of(graph: Graph, per_size: Collection[Node]) -> Dependence:
    flows = follow_rows(graph, [node for node in graph.inputs if node.shape], moves_mix=True, per_size=per_size)
    (result,) = graph.outputs
    if result not in flows:
        return Dependence(Mixing.NONE)
    compares_rows = any(len(flows[node].axes) > 1 for node in ancestors([result]) & flows.keys())
    # Any axes after the first are averaged, so a result for each pair of rows mixes them too.
    return Dependence(Mixing.MIXED if len(flows[result].axes) > 1 else flows[result].mixing, compares_rows)


def _graph_for(function: RowFunction, outputs: PyTree, targets: PyTree, rows: int) -> Graph:
    specs = with_row_count((outputs, targets), rows)
    return graph_of(jax.make_jaxpr(lambda outputs, targets: function(outputs, targets))(*specs))


def _values_that_follow_the_size(graph: Graph, larger: Graph) -> set[Node]:
    """Return the numbers that differ in the trace for a larger batch, and the floats that are computed from them."""
    from_the_batch = descendants(graph, graph.inputs)
    counts = []
    for node, twin in zip(graph.nodes, larger.nodes, strict=True):
        if node.op == "constant" and not node.shape and repr(node.value) != repr(twin.value):
            counts.append(node)
        elif node.op == "reduce_sum" and node not in from_the_batch and node.inputs[0].shape != twin.inputs[0].shape:
            counts.append(node)  # This is a count, such as a sum of ones.
    return descendants(graph, counts, through=lambda node: node.is_inexact or node not in from_the_batch)
