"""Images that do not run from 0 to 1, where a network has said in its trace that they must."""

from collections.abc import Iterable

from fitkit.base.pixels import UNIT_PIXELS, are_unit_pixels, pixel_range_message
from fitkit.base.warner import Warner
from fitkit.checks.scale import Sample
from fitkit.tracing.dataflow import REARRANGEMENTS, Graph, Node, descendants

_MOVES = REARRANGEMENTS | {"concatenate", "stack", "pad", "select_n"}


def takes_unit_pixels(graph: Graph) -> bool:
    """Return whether some part of the model takes pixels from 0 to 1."""
    return any(map(_is_unit_pixels, graph.nodes))


def warn_of_pixel_range(graph: Graph, samples: Iterable[Sample], what: str, warner: Warner) -> None:
    """Warn of inputs beyond 0 to 1 that reach such a network with no rescaling on the way.

    Args:
        graph: The trace of a batch.
        samples: The inputs.
        what: The words for this data, such as "validation data".
        warner: Gives the warning.
    """
    if not takes_unit_pixels(graph):
        return
    for sample in samples:
        low, high = sample.scale.low, sample.scale.high
        if are_unit_pixels(low, high):
            continue
        if any(map(_is_unit_pixels, descendants(graph, [sample.node], _keeps_the_scale))):
            message = pixel_range_message(f"In the {what}, {sample.name} has", low, high)
            warner.warn("data_scale", message, subject="pixels")


def _is_unit_pixels(node: Node) -> bool:
    return node.op == "name" and node.params["name"] == UNIT_PIXELS


def _keeps_the_scale(node: Node) -> bool:
    """Return whether an operation moves, resizes, brightens or blends images, as augmentation does."""
    is_blend = node.op in ("add", "mul", "min") and all(operand.source().op != "constant" for operand in node.inputs)
    return node.op in _MOVES or "_resize" in node.calls or is_blend
