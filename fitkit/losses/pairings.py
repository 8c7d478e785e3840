"""Telling, in the trace of a user's function, the pairings of rows that were meant from those that are accidents.

A pairing is an operation whose result has an entry for every two rows. A ranking loss makes one on purpose, as in
`scores - scores.T`. An accident is `outputs - targets` on the shapes (n, 1) and (n,), where broadcasting puts an axis
in front of one argument's rows.
"""

from typing import NamedTuple

from fitkit.tracing.dataflow import Node, ancestors, graph_of
from fitkit.tracing.jaxpr import AnyJaxpr

# A row count that no other axis is likely to have, so that the rows can be recognized in a trace.
MARKER_ROWS = 7919


class Pairings(NamedTuple):
    """How a function pairs rows, at one choice of its arguments' shapes.

    Attributes:
        suspect: The number of pairings of different arguments, after an axis was put in front of the rows of one.
        meant: The number of all other pairings.
        shifts: How often an axis is put in front of the rows.
    """

    suspect: int
    meant: int
    shifts: int

    def mends(self, other: "Pairings") -> bool:
        """Return whether these shapes undo an accident of the other shapes, and keep what was meant.

        An axis that the user wrote, as in `targets[None, :]`, is there at any shapes. So only a pairing that goes away
        together with a shift was an accident.
        """
        return self.suspect < other.suspect and self.shifts < other.shifts and self.meant >= other.meant


def pairings_in(traced: AnyJaxpr) -> Pairings:
    """Count the pairings in a function that was traced with `MARKER_ROWS` rows."""
    nodes = graph_of(traced).nodes
    pairings = [node for node in nodes if _is_pairing(node)]
    suspect = sum(map(_is_suspect, pairings))
    return Pairings(suspect, len(pairings) - suspect, sum(map(_is_shift, nodes)))


def _row_axis_count(node: Node) -> int:
    """Return the number of axes that run over the rows, leaving out those along which the value is only repeated."""
    while node.op in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    return node.shape.count(MARKER_ROWS)


def _is_pairing(node: Node) -> bool:
    counts = [_row_axis_count(operand) for operand in node.inputs]
    return sum(count > 0 for count in counts) > 1 and _row_axis_count(node) > max(counts)


def _is_shift(node: Node) -> bool:
    if node.op != "broadcast_in_dim" or MARKER_ROWS not in node.inputs[0].shape:
        return False
    row_axis = node.inputs[0].shape.index(MARKER_ROWS)
    return node.params["broadcast_dimensions"][row_axis] > row_axis


def _is_suspect(pairing: Node) -> bool:
    operands = [operand for operand in pairing.inputs if _row_axis_count(operand)]
    arguments = {frozenset(node for node in ancestors([operand]) if node.op == "input") for operand in operands}
    unpaired_ancestors = ancestors(operands, through=lambda node: _row_axis_count(node) == 1)
    return len(arguments) > 1 and any(map(_is_shift, unpaired_ancestors))
