"""Making a run fail for inputs that `predict` refuses."""

import numpy as np

from fitkit.shipping.onnx.graph import Graph


def refusing(graph: Graph, values: str, dtype: type, is_bad: str, problem: str) -> str:
    """Return the values as they are, through a node that fails the run with `problem` if any of them is bad."""
    # ONNX has no assertion, but an index out of range is an error, which gives the node's name.
    zeros = graph.node("Gather", np.zeros(1, dtype), graph.cast(is_bad, np.int64), name=problem)
    return graph.node("Add", values, zeros)


def refusing_outside(graph: Graph, integers: str, least: int, most: int, problem: str) -> str:
    """Return int64 values as they are, but fail the run with `problem` unless all are from `least` to `most`."""
    is_low = graph.node("Less", integers, np.int64(least))
    is_high = graph.node("Greater", integers, np.int64(most))
    return refusing(graph, integers, np.int64, graph.node("Or", is_low, is_high), problem)
