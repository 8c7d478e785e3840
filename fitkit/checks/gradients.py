"""Does the gradient of the loss reach every weight that is meant to train?"""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fitkit.adapters.base import Leaf
from fitkit.base.text import short_list
from fitkit.base.warner import Warner
from fitkit.parallel.arrays import local_parts
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants
from fitkit.tracing.jaxpr import PRODUCTS

_STEPWISE = ("floor", "ceil", "round", "sign")
_NAME_OF_A_WEIGHT = re.compile(r"(w|b|weight|bias)_?\d*", re.IGNORECASE)
_NAME_OF_A_CONSTANT = re.compile(
    r"mask|mean|^mu|std|sigma|var|min|max|median|cent|shift|offset|pos|freq|proj|fixed|const|init|state|prior|stat",
    re.IGNORECASE,
)
_VALUES_LOOKED_AT = 1000


def reached_by_gradient(losses: Sequence[Node]) -> set[Node]:
    """Return the values that the gradient of the losses reaches."""

    def passes_gradient(node: Node) -> bool:
        return node.is_inexact and node.op != "stop_gradient" and node.op not in _STEPWISE

    return ancestors(losses, through=passes_gradient)


def warn_of_missing_gradients(
    params: Mapping[str, Node],
    losses: Sequence[Node],
    unscored: Sequence[Node],
    warner: Warner,
    title: str = "The loss",
) -> None:
    """Warn of parameters whose gradient is always zero.

    Two causes are taken as meant: a `stop_gradient`, unless it stops all gradients, and that a parameter serves only
    the `unscored` outputs, for which the user gave no loss.
    """
    reached = reached_by_gradient(losses)
    missed = {name: node for name, node in params.items() if node not in reached and 0 not in node.shape}
    if not missed:
        return
    used = ancestors(losses)
    unstopped = ancestors(losses, through=lambda node: node.op != "stop_gradient")
    needed = used | ancestors(unscored)
    if unused := [name for name, node in missed.items() if node not in needed]:
        warner.warn(
            "untrained_weights",
            f"{title} does not depend on {short_list(unused)}, so training cannot improve these weights, while "
            "weight decay may still shrink them. Call their layer and use its result, or leave them out with "
            "trainable=.",
            subject="unused",
        )
    is_nothing_trained = len(missed) == len(params)
    if cut_off := [name for name, node in missed.items() if node in (used if is_nothing_trained else unstopped)]:
        warner.warn(
            "untrained_weights",
            f"No gradient reaches {short_list(cut_off)}, so training cannot improve these weights. Each way from them "
            "to the loss leads through an operation whose gradient is zero, such as argmax, round, a comparison, a "
            "cast to integers or stop_gradient. Use a smooth operation, or leave them out with trainable=.",
            subject="cut off",
        )


def without_cancelled_biases(params: Mapping[str, Node], loss: Node) -> dict[str, Node]:
    """Leave out each bias that a loss ignores though it uses its layer, as one of the model's derivatives does."""
    reached = reached_by_gradient([loss])
    used_layers = {name.rpartition(".")[0] for name, node in params.items() if node in reached}
    return {
        name: node
        for name, node in params.items()
        if node in reached or name.removesuffix("bias").removesuffix(".") not in used_layers
    }


def warn_of_bare_weights(arrays: Mapping[str, tuple[Node, Leaf]], losses: Sequence[Node], warner: Warner) -> None:
    """Warn of arrays that look like weights but never train, given those that the module holds unwrapped, by name."""
    reached = reached_by_gradient(losses) if arrays else set()
    weights = [
        name
        for name, (node, value) in arrays.items()
        if node in reached and node.is_inexact and _looks_like_a_weight(name, value)
    ]
    if weights:
        warner.warn(
            "untrained_weights",
            f"The module holds {short_list(weights)} as plain arrays, which never train. Wrap each weight in "
            "nnx.Param, and each constant in nnx.Variable.",
            subject="bare",
        )


def warn_of_integer_weights(params: Mapping[str, Node], losses: Sequence[Node], warner: Warner) -> None:
    """Warn of those among these integer parameters that the model computes with as if they were floats."""
    reached = reached_by_gradient(losses) if params else set()
    cast = {node.source() for node in reached if node.op == "convert_element_type" and node.is_inexact}
    if names := [name for name, node in params.items() if node in cast]:
        warner.warn(
            "untrained_weights",
            f"The parameters {short_list(names)} hold integers, which have no gradient and never train. Give them "
            "floats, such as 1.0 for 1, or wrap each constant in nnx.Variable.",
            subject="integers",
        )


def warn_of_layers_made_in_a_call(losses: Sequence[Node], warner: Warner) -> None:
    """Warn of a kernel that comes straight from the default initializer of Flax's layers, a truncated normal."""

    def is_just_drawn(kernel: Node) -> bool:
        kernel = kernel.source()
        arrays = [factor.source() for factor in kernel.inputs if factor.source().shape]
        return kernel.op == "mul" and len(arrays) == 1 and "_truncated_normal" in arrays[0].calls

    products = [node for node in ancestors(losses) if node.op in PRODUCTS]
    if any(is_just_drawn(node.inputs[1]) for node in products):
        warner.warn(
            "untrained_weights",
            "The model makes a layer, such as nnx.Linear(...), when it is called. That layer's weights are drawn anew "
            "in each call, and never train. Make it in __init__, and keep it in an attribute.",
            subject="drawn",
        )


def warn_of_hidden_layers(
    losses: Sequence[Node], hidden: Callable[[], Mapping[str, list[Leaf]]], warner: Warner
) -> None:
    """Warn of layers that the model calls but does not hold. `hidden` finds the parameters of any such, by name."""
    constants = {id(node.value) for node in ancestors(losses) if node.op == "constant" and len(node.shape) > 1}
    if not constants:
        return
    if names := [name for name, params in hidden().items() if not constants.isdisjoint(map(id, params))]:
        warner.warn(
            "untrained_weights",
            f"The model holds the layers {short_list(names)} only in the closure of a function, so their weights are "
            "neither trained nor saved. Make each an attribute of a module, and call it in that module's __call__.",
            subject="hidden",
        )


def warn_of_captured_weights(
    graph: Graph, losses: Sequence[Node], params: Mapping[str, Leaf], is_captured: Callable[[str], bool], warner: Warner
) -> None:
    """Warn if the loss uses the model's weights as constants, because a function closed over the model.

    A constant may also be a copy on purpose: an anchor for the weights, or a teacher that was cloned from the model.
    It is a mistake if the function can reach the parameter itself, or if it only sums the copy up into a penalty.

    Args:
        graph: The trace of one training batch.
        losses: What is minimised.
        params: The arrays of the parameters that train, by name.
        is_captured: Tells whether a loss, `forward` or a function in an attribute can reach the named parameter.
        warner: Gives the warning.
    """
    used = ancestors(losses)
    constants = [node for node in used if node.op == "constant"]
    names = {id(array): name for name, array in params.items()}
    copies = {node: names[id(node.value)] for node in constants if id(node.value) in names}
    captured = {name for name in copies.values() if is_captured(name)}
    if copies:
        fixed = used - descendants(graph, graph.inputs)
        summed = ancestors(node for node in fixed if node.op == "reduce_sum" and not node.shape)
        captured |= {name for node, name in copies.items() if node in summed}
    for name, array in params.items():  # JAX writes a scalar into the trace by its value.
        if not np.ndim(array) and is_captured(name) and any(node.scalar() == array.item() for node in constants):
            captured.add(name)
    if captured:
        warner.warn(
            "untrained_weights",
            f"A function reads {short_list(sorted(captured))} from outside, through a closure or a global, so it sees "
            "the weights from before training and gives them no gradient. Compute that part from the module that "
            'an objective or a penalty is given, as in penalties={"l1": lambda module, batch: ...}. In the module, '
            "call self.layer in __call__, and keep no lambda or bound method of it in an attribute.",
            subject="captured",
        )


def _looks_like_a_weight(name: str, value: Leaf) -> bool:
    """Return whether an array is named as weights are, or holds what an initializer gives: one value, or noise."""
    last_word = next((part for part in reversed(name.split(".")) if not part.isdigit()), name)
    if _NAME_OF_A_WEIGHT.fullmatch(last_word):
        return True
    if _NAME_OF_A_CONSTANT.search(last_word):
        return False
    values = np.ravel(local_parts(value)[0])[:_VALUES_LOOKED_AT].real.astype(float)
    if len(values) < 2:
        return last_word in ("scale", "gain", "gamma") and values.tolist() == [1]
    if np.ptp(values) == 0:
        return bool(values[0] in (0, 1)) or last_word.startswith(("gamma", "layer_scale"))
    # Unlike a table of positions or of statistics, noise lies around zero, in no order, with hardly any repeats.
    rises = np.mean(np.diff(values) > 0)
    is_centered = abs(values.mean()) < 3 * values.std() / np.sqrt(len(values))
    return bool(
        np.ndim(value) >= 2 and is_centered and 0.2 < rises < 0.8 and len(set(abs(values))) > 0.95 * len(values)
    )
