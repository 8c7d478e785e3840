"""Do the outputs end in a sigmoid or a softmax, although the loss takes them for logits?"""

import math
from dataclasses import replace

from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.metrics.base import traits_of
from fitkit.step.heads import Head
from fitkit.step.objective import Objective
from fitkit.tracing.bounds import bounds_of, is_softmax, softmax_sum
from fitkit.tracing.dataflow import Node, ancestors

# After these an output cannot change its sign, so a binary classifier always gives the same answer.
_ONE_SIGNED = {"relu": "ReLU", "softplus": "softplus", "log_sigmoid": "log_sigmoid", "log_softmax": "log_softmax"}


def squashing_of(output: Node, depth: int = 0) -> str | None:
    """Return "sigmoid" or "softmax" if the values are the probabilities that one gives, or means of such."""
    node = _unclipped(output)
    if node.op == "logistic" or _is_sigmoid_by_hand(node):
        return "sigmoid"
    if is_softmax(node):
        return "softmax"
    if depth > 16:  # This also ends the walk round a loop.
        return None
    kinds = {squashing_of(part, depth + 1) for part in _averaged_parts(node)}
    return kinds.pop() if len(kinds) == 1 else None


def with_squashings(objective: Objective, outputs: PyTree) -> Objective:
    """Return the objective with each head marked whose class metrics would take probabilities for logits.

    That is so for a model that ends in a sigmoid or a softmax, under a loss of the user's own. If there is no such
    head, the objective itself is returned.
    """

    def marked(head: Head) -> Head:
        if head.builtin_loss is not None or not any(traits_of(metric).needs_classes for metric in head.metrics):
            return head
        squashing = squashing_of(head.output(outputs))
        return head if squashing == head.squashing else replace(head, squashing=squashing)

    heads = tuple(map(marked, objective.heads))
    return objective if heads == objective.heads else replace(objective, heads=heads)


def warn_of_squashed_outputs(head: Head, output: Node, loss: Node, warner: Warner) -> None:
    """Warn if the head's loss takes logits, but its output has been through an activation that spoils them."""
    assert head.loss is not None
    what = "The model's output" if head.key is None else f"The model's output {head.key!r}"
    total = softmax_sum(output.source())
    if total and output.shape[1:] in ((), (1,)) and math.prod(total.shape) == math.prod(total.inputs[0].shape):
        warner.warn(
            "squashed_outputs",
            f"{what} ends in a softmax over one value, which is always 1, so the model cannot learn. Remove the "
            'softmax; for two classes, use loss="binary_cross_entropy".',
            subject=str(head.key),
        )
    if head.scaling is not None and _cannot_go_below_the_center(output):
        warner.warn(
            "squashed_outputs",
            f"{what} is never negative, as after a ReLU, a softplus or a sigmoid. But with prepare the module learns "
            "the target less its centre, so it could predict no value below that. Remove the last activation.",
            subject=str(head.key),
        )
    if head.loss.accepts_probabilities and head.squashing:
        return
    activation = squashing_of(output)
    if head.loss.kind == "binary":
        activation = activation or next(
            (_ONE_SIGNED[name] for name in output.source().calls if name in _ONE_SIGNED), None
        )
    activation = activation or _described_by_its_range(output, is_binary=head.loss.kind == "binary")
    if activation is None:
        return
    if head.loss.classifies or (head.loss.kind == "custom" and _takes_logits(loss, output)):
        warner.warn(
            "squashed_outputs",
            f"{what} ends in a {activation}, but the loss {head.loss.name!r} takes logits, and turns them into "
            f"probabilities itself. So the loss and the metrics are wrong. Remove the last {activation} from the "
            "model; get_preds gives probabilities without it.",
            subject=str(head.key),
        )


def _cannot_go_below_the_center(output: Node) -> bool:
    """Return whether in an output of the form `own * scale + center`, the module's `own` is never negative."""
    total = output.source()
    if total.op != "add" or (product := total.inputs[0].source()).op != "mul":
        return False
    own = product.inputs[0]
    low, high = bounds_of(own)
    return 0 <= low < high or "softplus" in own.source().calls


def _described_by_its_range(output: Node, *, is_binary: bool) -> str | None:
    """Return words for the end of a model whose outputs have too narrow a range for logits, or None if they do not."""
    low, high = bounds_of(output)
    if low == high:
        return None
    if low >= 0 and high <= 1.001:  # An epsilon may have been added.
        return "function with values from 0 to 1"
    if is_binary and output.source().op == "tanh":
        return "tanh"
    return "function that is never negative" if is_binary and low >= 0 else None


def _unclipped(node: Node) -> Node:
    """Return the value from before any rearranging, and any clipping to a range within 0 and 1."""
    node = node.source()
    while "clip" in node.calls[-1:] and node.op in ("min", "max"):
        node = max(node.inputs, key=lambda operand: operand.scalar() is None).source()
    return node


def _is_sigmoid_by_hand(node: Node) -> bool:
    """Return whether the value is `1 / (1 + exp(x))` or `exp(x) / (1 + exp(x))`."""
    if node.op != "div" or (node.inputs[0].scalar() != 1 and node.inputs[0].source().op != "exp"):
        return False
    divisor = node.inputs[1].source()
    return divisor.op == "add" and {part.scalar() or part.source().op for part in divisor.inputs} == {1, "exp"}


def _averaged_parts(node: Node) -> list[Node]:
    """Return the values that this one is a mean of, or a choice from. There are none if it is neither."""
    if node.op in ("merge", "concatenate", "stack", "reduce_max"):
        return [operand for operand in node.inputs if operand.is_inexact]
    if node.op not in ("div", "mul"):
        return []
    total, factor = node.inputs
    if node.op == "mul" and total.scalar() is not None:
        total, factor = factor, total
    number = factor.scalar()
    if number is None or not (number >= 1 if node.op == "div" else 0 < number <= 1):
        return []
    return _summands(total.source())


def _summands(node: Node) -> list[Node]:
    summands: list[Node] = []
    pending = [node]
    while pending and len(summands) < 256:
        node = pending.pop()
        if node.op in ("add", "reduce_sum"):
            pending += [operand.source() for operand in node.inputs if operand.scalar() != 0]
        else:
            summands.append(node)
    return summands


def _takes_logits(loss: Node, output: Node) -> bool:
    """Return whether a user's loss puts the output through a sigmoid, a softmax or the logarithm of one."""
    source = output.source()
    in_the_loss = ancestors([loss], through=lambda node: node is not source) - {source}
    normalising = [node for node in in_the_loss if node.op in ("log", "log1p", "logistic") or squashing_of(node)]
    steps = ancestors(normalising, through=lambda node: node is not source) - {source}
    return any(node.op in ("exp", "logistic") and _unshifted(node.inputs[0], source) is source for node in steps)


def _unshifted(node: Node, stop: Node) -> Node:
    """Return the value from before it was negated, scaled, or shifted by a number or its own maximum."""
    node = node.source()
    while node is not stop:
        varying = [operand for operand in node.inputs if operand.scalar() is None]
        if node.op in ("neg", "abs") or (node.op == "sub" and _is_maximum(node.inputs[1])):
            node = node.inputs[0].source()
        elif node.op in ("sub", "mul", "div") and len(varying) == 1:
            node = varying[0].source()
        elif node.op == "mul" and len(factors := [part for part in varying if stop in ancestors([part])]) == 1:
            node = factors[0].source()  # A margin is the logit times a label of 1 or -1.
        else:
            break
    return node


def _is_maximum(node: Node) -> bool:
    def only_passes_it_on(step: Node) -> bool:
        return step.source() is not step or step.op in ("stop_gradient", "max", "select_n")

    return any(found.op == "reduce_max" for found in ancestors([node], through=only_passes_it_on))
