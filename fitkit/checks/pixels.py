"""Images whose range is not the one that a network's trace shows it to expect."""

import math
from collections.abc import Iterable

from fitkit.base.pixels import UNIT_PIXELS, are_unit_pixels, pixel_range_message
from fitkit.base.warner import Warner
from fitkit.checks.scale import Sample
from fitkit.tracing.dataflow import REARRANGEMENTS, Graph, Node, descendants

_MOVES = REARRANGEMENTS | {"concatenate", "stack", "pad", "select_n"}


def takes_unit_pixels(graph: Graph) -> bool:
    """Return whether some part of the model takes pixels from 0 to 1."""
    return any(map(_is_unit_pixels, graph.nodes))


def is_taken_as_unit_pixels(graph: Graph, node: Node) -> bool:
    """Return whether an input reaches a network that takes pixels from 0 to 1, with no rescaling on the way."""
    return any(map(_is_unit_pixels, descendants(graph, [node], _keeps_the_scale)))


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
        if is_taken_as_unit_pixels(graph, sample.node):
            message = pixel_range_message(f"In the {what}, {sample.name} has", low, high)
            warner.warn("data_scale", message, subject="pixels")


def warn_of_second_division(graph: Graph, samples: Iterable[Sample], warner: Warner) -> None:
    """Warn of images from 0 to 1 that the model divides by 255, as many written for Keras do."""
    for sample in samples:
        if len(sample.node.shape) < 3 or not 0 <= sample.scale.low < sample.scale.high <= 1:
            continue
        moved = descendants(graph, [sample.node], _keeps_the_scale)
        if any(_divides_by_255(node) and not moved.isdisjoint(node.inputs) for node in graph.nodes):
            warner.warn(
                "data_scale",
                f"The model divides {sample.name} by 255, but its values already run from 0 to 1, as those of "
                "from_folder do. So the layers get images that are almost black. Remove the division, such as Keras's "
                "Rescaling(1 / 255). If it is part of a pretrained model, multiply by 255 in front of that.",
                subject="divided twice",
            )


def _divides_by_255(node: Node) -> bool:
    if node.op == "div":
        return node.inputs[1].scalar() == 255
    factors = [operand.scalar() or 0 for operand in node.inputs] if node.op == "mul" else []
    return any(math.isclose(factor, 1 / 255, rel_tol=1e-3) for factor in factors)


def _is_unit_pixels(node: Node) -> bool:
    return node.op == "name" and node.params["name"] == UNIT_PIXELS


def _keeps_the_scale(node: Node) -> bool:
    """Return whether an operation moves, resizes, brightens or blends images, as augmentation does."""
    is_blend = node.op in ("add", "mul", "min") and all(operand.source().op != "constant" for operand in node.inputs)
    return node.op in _MOVES or "_resize" in node.calls or is_blend
