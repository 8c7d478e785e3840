"""Proving that a function of two arrays gives the same when they are swapped."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from fitkit.tracing.dataflow import Graph, Node, graph_of
from fitkit.tracing.jaxpr import AnyJaxpr

_COMMUTATIVE = frozenset({"add", "max", "min", "eq", "ne", "and", "or", "xor"})
# f(-x) is f(x) for the first kind, and -f(x) for the second.
_EVEN = frozenset({"abs", "square", "cosh", "cos"})
_ODD = frozenset({"convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "sign", "tanh"})


class _Term(NamedTuple):
    """An expression, as a number that equal expressions share, and its sign."""

    number: int
    sign: int = 1


def is_symmetric(traced: AnyJaxpr) -> bool:
    """Return True if simple algebra shows that swapping the two arguments changes no result.

    >>> import jax
    >>> is_symmetric(jax.make_jaxpr(lambda a, b: abs(a - b))(1.0, 2.0))
    True
    """
    graph = graph_of(traced)
    if any(node.op == "merge" for node in graph.nodes):
        return False
    numbers: dict[Hashable, int] = {}
    return _results(graph, graph.inputs, numbers) == _results(graph, graph.inputs[::-1], numbers)


def _results(graph: Graph, arguments: list[Node], numbers: dict[Hashable, int]) -> list[_Term]:
    terms = {node: _Term(numbers.setdefault(place, len(numbers))) for place, node in enumerate(arguments)}
    for node in graph.nodes:
        operands = [terms[operand] for operand in node.inputs]
        if node.op == "custom_derivative":
            terms[node] = operands[0]
        elif node.op != "input":
            form, sign = _normal_form(node, operands)
            terms[node] = _Term(numbers.setdefault(form, len(numbers)), sign)
    return [terms[node] for node in graph.outputs]


def _normal_form(node: Node, operands: list[_Term]) -> tuple[Hashable, int]:
    """Return a description that is equal for equal expressions, and the sign that was taken out of it."""
    if node.op == "constant":
        number = node.scalar()
        return (node if number is None else repr(number)), 1
    operation = (node.op, str(node.type), repr(node.params))
    unsigned = tuple(operand.number for operand in operands)
    sign = math.prod(operand.sign for operand in operands)
    if node.op == "sub":
        return (operation, *sorted(operands)), 1 if operands[0] <= operands[1] else -1
    if node.op == "mul":
        return (operation, *sorted(unsigned)), sign
    if node.op in _COMMUTATIVE:
        return (operation, *sorted(operands)), 1
    if node.op in _EVEN or (node.op == "integer_pow" and node.params["y"] % 2 == 0):
        return (operation, *unsigned), 1
    if node.op == "pow" and (node.inputs[1].scalar() or 1) % 2 == 0:
        return (operation, unsigned[0], operands[1]), 1
    if node.op in _ODD or node.op == "div":
        return (operation, *unsigned), sign
    if node.op == "split":  # Its several results have the same operands, and must not be taken for each other.
        return (node, *operands), 1
    return (operation, *operands), 1
