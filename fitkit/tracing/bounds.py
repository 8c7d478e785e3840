"""The range of numbers that a value in a trace can take, whatever the inputs are."""

import math
from typing import NamedTuple

from fitkit.tracing.dataflow import Node, ancestors


class Bounds(NamedTuple):
    """The least and the greatest number that a value may hold. The true range may be narrower."""

    low: float = -math.inf
    high: float = math.inf


_OF_FUNCTIONS = {
    "logistic": Bounds(0, 1),
    "tanh": Bounds(-1, 1),
    "erf": Bounds(-1, 1),
    "erfc": Bounds(0, 2),
    "exp": Bounds(low=0),
    "abs": Bounds(low=0),
}


def bounds_of(value: Node, depth: int = 8) -> Bounds:
    """Return the bounds that follow from the last `depth` operations that compute a value."""
    node = value.source()
    if (number := node.scalar()) is not None:
        return Bounds(number, number)
    if is_softmax(node):
        return Bounds(0, 1)
    if node.op in _OF_FUNCTIONS:
        return _OF_FUNCTIONS[node.op]
    if not depth or node.op not in ("add", "sub", "mul", "div", "min", "max", "select_n", "integer_pow"):
        return Bounds()
    operands = [bounds_of(operand, depth - 1) for operand in node.inputs if operand.is_inexact or not operand.shape]
    if node.op == "integer_pow":
        return _reciprocal(operands[0]) if operands and node.params["y"] == -1 else Bounds()
    if len(operands) < 2:
        return Bounds()
    if node.op == "select_n":
        return Bounds(min(case.low for case in operands), max(case.high for case in operands))
    return _combined(node.op, *operands)


def is_softmax(node: Node) -> bool:
    """Return whether a value is `exp(x) / sum(exp(x))`, perhaps with an epsilon, or `exp(log_softmax(x))`."""
    return softmax_sum(node) is not None


def softmax_sum(node: Node) -> Node | None:
    """Return the sum that normalises a softmax, or None if the value is no softmax."""
    if node.op == "div" and node.inputs[0].source().op == "exp":
        normaliser = node.inputs[1]
    elif node.op == "exp" and node.inputs[0].source().op == "sub":
        normaliser = node.inputs[0].source().inputs[1]
    else:
        return None

    def leads_to_the_sum(step: Node) -> bool:
        if node.op == "exp" and step.op in ("log", "abs", "add"):
            return True
        return step.source() is not step or (step.op == "add" and any(part.scalar() for part in step.inputs))

    sums = [step for step in ancestors([normaliser], through=leads_to_the_sum) if step.op == "reduce_sum"]
    if len(sums) != 1:
        return None
    terms = ancestors(sums[0].inputs, through=lambda step: step.op == "select_n" or step.source() is not step)
    return sums[0] if any(term.op == "exp" for term in terms) else None


def _combined(op: str, first: Bounds, second: Bounds) -> Bounds:
    if op == "add":
        return Bounds(first.low + second.low, first.high + second.high)
    if op == "sub":
        return Bounds(first.low - second.high, first.high - second.low)
    if op in ("min", "max"):
        choose = min if op == "min" else max
        return Bounds(choose(first.low, second.low), choose(first.high, second.high))
    factor = _reciprocal(second) if op == "div" else second
    products = [left * right if left and right else 0 for left in first for right in factor]
    return Bounds(min(products), max(products))


def _reciprocal(bounds: Bounds) -> Bounds:
    return Bounds(1 / bounds.high, 1 / bounds.low) if bounds.low > 0 else Bounds()
