"""The kinds of nonlinear operation that a model applies. They are read from a trace, so nothing is compiled."""

from collections.abc import Iterable

from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants

# By primitive. Two spellings of one function, such as a sigmoid written with an exponential, have the same kind.
_KINDS = {"max": "max", "tanh": "tanh", "erf": "erf", "erfc": "erf", "sin": "sin"}
_KINDS |= dict.fromkeys(("logistic", "exp", "expm1"), "exp")


def activations_between(graph: Graph, weights: Iterable[Node], outputs: Iterable[Node]) -> list[str]:
    """Return the kinds of the nonlinear operations on the way from `weights` to `outputs`, sorted."""
    between = descendants(graph, [node for node in weights if node.is_inexact]) & ancestors(outputs)
    return sorted({_KINDS[node.op] for node in between if node.op in _KINDS and node.is_inexact})
