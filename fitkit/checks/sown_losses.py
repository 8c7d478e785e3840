"""Does the module sow a loss, such as a KL term, that nothing adds to the one that is minimised?"""

import re
from collections.abc import Sequence

from fitkit.adapters.base import Sown
from fitkit.base.text import short_list
from fitkit.base.warner import Warner
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants

_NAME_OF_A_LOSS = re.compile(r"loss|penalt|regulari|balanc|(?<![a-z])(kld?|reg|l1|l2)(?![a-z])", re.IGNORECASE)


def may_sow_a_loss(graph: Graph, params: Sequence[Node], variables: Sequence[Node]) -> bool:
    """Return whether a number that depends on the parameters is thrown away, or only stored in one of `variables`.

    Only then is it worth tracing the model again, to learn the names of what it sows.
    """
    used = {operand for node in graph.nodes for operand in node.inputs}.union(graph.outputs)
    dropped = [node for node in graph.nodes if node not in used and len(node.shape) <= (0 if node.calls else 1)]
    stored = [node for node in variables if not node.shape]
    candidates = [node for node in dropped + stored if node.is_inexact and node.op not in ("stop_gradient", "input")]
    return not ancestors(candidates).isdisjoint(params)


def warn_of_sown_losses(
    graph: Graph, params: Sequence[Node], used: Sequence[Node], sown: Sequence[Sown], warner: Warner
) -> None:
    """Warn of sown values that are named as losses are, depend on the parameters, and are not `used`."""
    learned = descendants(graph, params)
    returned = ancestors(used)

    def only_totals_it(node: Node) -> bool:
        is_scaled = node.op in ("mul", "div") and any(operand not in learned for operand in node.inputs)
        return node.op == "reduce_sum" or is_scaled or node.source() is not node

    def is_lost(node: Node) -> bool:
        return node in learned and (ancestors([node], through=only_totals_it) & learned).isdisjoint(returned)

    if lost := [each for each in sown if _NAME_OF_A_LOSS.search(each.label) and any(map(is_lost, each.values))]:
        labels = short_list(list(dict.fromkeys(each.label for each in lost)))
        warner.warn(
            "sown_loss",
            f"The module sows {labels}, but nothing adds that to the loss, so the model trains without it. "
            f'Add it with penalties={{"{lost[0].name}": lambda module, batch: sum(batch.sown["{lost[0].name}"])}}, '
            "or in a phase return it from the module.",
        )
