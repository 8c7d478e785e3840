"""Do the ids or labels fit the tables that the user's own code looks them up in? JAX raises no error if they do not."""

from collections.abc import Mapping

import numpy as np
from jax.lax import GatherScatterMode

from fitkit.base.warner import Warner
from fitkit.tracing.dataflow import Graph, Node

_KEEPING_ALL_VALUES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
_VALUES_LOOKED_AT = 100_000


def warn_of_ids_out_of_range(graph: Graph, arrays: Mapping[Node, tuple[str, np.ndarray]], warner: Warner) -> None:
    """Warn of integers beyond the end of a table, or of a `one_hot`.

    Args:
        graph: The trace of one batch.
        arrays: For each of its inputs that holds integers, the words for it in a message, and its rows on the host.
        warner: Gives the warning.
    """
    if not arrays:
        return
    comparisons = [node for node in graph.nodes if node.op in ("eq", "ne", "lt", "le", "gt", "ge")]
    for node in comparisons:
        if "_one_hot" in node.calls and (ids := _unwrapped(node.inputs[0])) in arrays:
            _check_one_hot(*arrays[ids], max(node.inputs[1].shape, default=0), warner)
    # Code that compares its ids with a number above 0 masks the ones that are out of range.
    masked = {_unwrapped(node.inputs[0]) for node in comparisons if (node.inputs[1].scalar() or 0) > 0}
    for node in filter(_is_clamping_lookup, graph.nodes):
        if (ids := _unwrapped(node.inputs[1])) in arrays and ids not in masked:
            _check_table(*arrays[ids], node.inputs[0].shape[0], warner)


def _is_clamping_lookup(node: Node) -> bool:
    if node.op != "gather" or node.calls or node.params["mode"] == GatherScatterMode.FILL_OR_DROP:
        return False
    return bool(node.params["dimension_numbers"].start_index_map == (0,))


def _check_table(what: str, ids: np.ndarray, size: int, warner: Warner) -> None:
    if (largest := _sample(ids).max(initial=0)) >= size:
        warner.warn(
            "stray_labels",
            f"The {what} have the id {largest}, but they index a table of {size} entries, so JAX reads the last entry "
            "in its place. Make the table longer, or renumber the ids from 0.",
            subject=f"{what} in a table",
        )


def _check_one_hot(what: str, ids: np.ndarray, size: int, warner: Warner) -> None:
    """Warn only of numbering from 1. Any other value out of range is the usual way to have a position ignored."""
    values = _sample(ids)
    if values.size and (values.min(), values.max()) == (1, size):
        warner.warn(
            "stray_labels",
            f"The {what} run from 1 to {size}, but one_hot with {size} classes takes 0 to {size - 1}, and turns {size} "
            "into all zeros. Subtract 1 from them.",
            subject=f"{what} in one_hot",
        )


def _sample(ids: np.ndarray) -> np.ndarray:
    rows = max(1, _VALUES_LOOKED_AT // max(1, ids[:1].size))
    return np.asarray(ids[:: max(1, len(ids) // rows)])


def _unwrapped(node: Node) -> Node:
    """Return the indices from before they were reshaped, and before indexing added the length to negative ones."""
    while True:
        if node.op in _KEEPING_ALL_VALUES:
            node = node.inputs[0]
        elif node.op == "select_n" and node.inputs[-1].op == "add" and node.inputs[1] in node.inputs[-1].inputs:
            node = node.inputs[1]
        else:
            return node
