"""Mistakes in a user's objective, phases or penalties that give a number all the same."""

from collections.abc import Sequence

from fitkit.base.warner import Warner
from fitkit.checks.gradients import reached_by_gradient
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants
from fitkit.tracing.rows import Mixing, follow_rows

_ARITHMETIC = ("add", "sub", "mul", "div")


def require_a_gradient(title: str, loss: Node, params: Sequence[Node], which: str) -> None:
    """Refuse a loss whose gradient is zero for all of these parameters. `which` says what they are."""
    if params and reached_by_gradient([loss]).isdisjoint(params):
        raise ValueError(
            f"{title} gives no gradient to any of {which}, so training could not improve them. Compute it from the "
            "module that the function is given, and not from one in a closure or a global. Check the filter trainable, "
            "and look for a stop_gradient, argmax, comparison or cast to integers on the way."
        )


def require_fixed_weights(titles: Sequence[str], total_weights: Sequence[Node], params: Sequence[Node]) -> None:
    """Refuse, for accumulation, a `Weighted` whose weights have a gradient. Their sum is taken beforehand."""
    for title, total_weight in zip(titles, total_weights, strict=True):
        if not reached_by_gradient([total_weight]).isdisjoint(params):
            raise ValueError(
                f"{title} returns a Weighted whose weights have a gradient, so accumulated batches would not equal "
                "one large batch. Pass the weights through jax.lax.stop_gradient, or raise batch_size in place of "
                "accumulate."
            )


def warn_of_broadcast_rows(graph: Graph, title: str, loss: Node, batch: Sequence[Node], warner: Warner) -> None:
    """Warn of arithmetic on the shapes (n, 1) and (n,), which pairs every row with every other.

    A function that means that adds the axis itself, as in `scores[:, None] - scores[None, :]`.
    """
    shapes = {(array.shape[0], array.shape[0]) for array in batch} - {(1, 1)}
    squares = [node for node in ancestors([loss]) if node.op in _ARITHMETIC and node.shape in shapes]
    if not squares:
        return
    from_the_batch = descendants(graph, batch)
    for square in squares:
        rows = square.shape[0]
        by_shape = {operand.shape: operand for operand in square.inputs if operand in from_the_batch}
        column, row = by_shape.get((rows, 1)), by_shape.get((1, rows))
        if (
            column
            and row
            and _has_an_added_axis(row)
            and not _has_an_added_axis(column)
            and column.source() is not row.source()
        ):
            warner.warn(
                "batch_dependence",
                f"{title} combines an array of shape ({rows}, 1) with one of shape ({rows},). They broadcast to "
                f"({rows}, {rows}), which pairs every row with every other. Give both one shape, as in "
                "module(batch.x)[:, 0] - batch.y.",
                subject="broadcast",
            )


def warn_of_a_ratio(graph: Graph, title: str, loss: Node, batch: Sequence[Node], warner: Warner) -> None:
    """Warn, for accumulation, of a loss that divides by a sum over its own batch."""
    flow = follow_rows(graph, batch).get(loss)
    if flow is not None and flow.mixing is Mixing.RATIO:
        warner.warn(
            "batch_dependence",
            f"{title} divides one sum over the batch by another, as a masked mean does, so accumulated batches do not "
            "equal one large batch. Return fk.losses.Weighted(values, mask), which does.",
            subject="ratio",
        )


def _has_an_added_axis(node: Node) -> bool:
    while node.op == "convert_element_type":
        node = node.inputs[0]
    return node.op in ("broadcast_in_dim", "reshape") and len(node.inputs[0].shape) == 1
