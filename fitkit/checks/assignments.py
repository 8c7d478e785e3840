"""Finding what a model assigns to in a call, but loses afterwards.

Training keeps assignments to variables, but not to the parameters that it trains. Evaluation keeps none, which is right
for counters and running statistics, and wrong for recurrent state.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fitkit.adapters.base import Leaf, Weights
from fitkit.base.text import short_list
from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.step.pure_model import CopyFunction, PureModel, StepKeys
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants, graph_of
from fitkit.tracing.eager import is_eager

# What happens to an array that only passes through a transform, such as `nnx.scan` or `nnx.remat`.
_PASSING_ON = {"merge", "copy", "transpose", "sharding_constraint", "reshard"}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}
_MOST_NAMES = 5


class _Call(NamedTuple):
    """The trace of one call.

    Attributes:
        graph: All of it. Its first inputs are the model's arrays, in the order of `Blueprint.names`.
        x: The inputs.
        outputs: The outputs.
        changed: The new value of each array that was changed, by its index.
    """

    graph: Graph
    x: list[Node]
    outputs: list[Node]
    changed: dict[int, Node]


def check_assignments(model: PureModel, warner: Warner) -> None:
    """Warn of assignments that matter but are lost. The model must have been traced with `lost` set."""
    assert model.lost is not None
    if model.lost.added_params:
        warner.warn(
            "untrained_weights",
            f"The model makes the parameters {short_list(model.lost.added_params, _MOST_NAMES)} when it is called. "
            "Each step calls a copy, so they are made anew every time, and never train. Make them in __init__, or "
            "call the module once before fk.compile.",
            subject="added",
        )
    specs = jax.tree.leaves(model.blueprint.weights)
    suspects = {index for index in model.lost.indices if not _is_counter(specs[index])}
    if not suspects or model.lost.call is None or is_eager():
        return
    call = _trace(model, model.lost.call, model.lost.x, suspects)
    if model.train:
        _check_params(model, call, warner)
    else:
        _check_recurrent_state(model, call, warner)


def _is_counter(spec: jax.ShapeDtypeStruct) -> bool:
    return math.prod(spec.shape) == 1 and jnp.issubdtype(spec.dtype, jnp.integer)


def _trace(model: PureModel, call: CopyFunction, x: PyTree, suspects: set[int]) -> _Call:
    """Trace the model again, with the new values of the suspects among the results."""
    indices: list[int] = []

    def run(weights: Weights, x: PyTree) -> tuple[list[Leaf], PyTree]:
        copy = model.blueprint.build(weights, model.train, StepKeys().streams())
        outputs = call(copy, x)
        assigned = copy.assigned()
        indices.extend(sorted(suspects & assigned.keys()))
        return [assigned[index] for index in indices], outputs

    with model.devices.tracing():
        graph = graph_of(jax.make_jaxpr(run)(model.blueprint.weights, x))
    new_values = zip(indices, graph.outputs, strict=False)
    changed = {index: new for index, new in new_values if not _is_passed_on(graph.inputs[index], new)}
    inputs = graph.inputs[len(model.blueprint.names) :]
    return _Call(graph, inputs, graph.outputs[len(indices) :], changed)


def _is_passed_on(old: Node, new: Node) -> bool:
    sources = ancestors([new], through=lambda node: node.op in _PASSING_ON)
    # A merge also names the condition of its branch or loop, which has another type.
    return {node for node in sources if node.op not in _PASSING_ON and node.type.dtype == old.type.dtype} == {old}


def _check_params(model: PureModel, call: _Call, warner: Warner) -> None:
    if names := [model.blueprint.names[index] for index in call.changed]:
        warner.warn(
            "untrained_weights",
            f"The model assigns to the parameters {short_list(names, _MOST_NAMES)} when it is called, but only the "
            "optimizer changes those that train, so the new values are lost after each call. "
            + model.blueprint.advice_on_assigning,
            subject="assigned",
        )


def _check_recurrent_state(model: PureModel, call: _Call, warner: Warner) -> None:
    """Warn of variables that carry something of one batch's rows to the outputs of the next.

    A running statistic also does, but it has pooled the rows, and the outputs see them by another way too.
    """
    from_inputs = descendants(call.graph, call.x)
    from_single_rows = descendants(call.graph, call.x, through=lambda node: not _pools_rows(node, from_inputs))
    carried = from_inputs if from_single_rows.isdisjoint(call.outputs) else from_single_rows
    read = ancestors(call.outputs)
    recurrent = [
        index
        for index, new in call.changed.items()
        if call.graph.inputs[index] in read
        and (new in carried or _is_running_total(call, call.graph.inputs[index], new, from_single_rows))
    ]
    if names := [model.blueprint.names[index] for index in recurrent]:
        warner.warn(
            "state_in_evaluation",
            f"The model keeps recurrent state in {short_list(names, _MOST_NAMES)}. Training carries it from each batch "
            "to the next, but evaluation and prediction start every batch from the stored value, so they compute "
            "something else. Put a whole sequence in each row, and make the initial state inside __call__.",
        )


def _is_running_total(call: _Call, old: Node, new: Node, from_single_rows: set[Node]) -> bool:
    """Return whether a variable is added to or scales what the model computes, and is no moving average or extreme."""
    for node in ancestors([new]):
        decays = node.op == "mul" and any(0 < (operand.scalar() or 0) < 1 for operand in node.inputs)
        if (decays or node.op in ("sub", "max", "min")) and any(operand.source() is old for operand in node.inputs):
            return False

    is_counter = ancestors([new]).isdisjoint(call.x)  # It may scale something as a schedule does.

    def passes_it_on(node: Node) -> bool:
        if node.op == "add" or (node.op == "mul" and not is_counter):
            return True
        is_plain = node.op in ("mul", "dot_general", "tanh") or node.source() is not node
        return is_plain and node not in from_single_rows

    reached = descendants(call.graph, [old], through=passes_it_on) & ancestors(call.outputs)
    return not reached.isdisjoint({*from_single_rows, *call.outputs})


def _pools_rows(node: Node, from_inputs: set[Node]) -> bool:
    """Return whether a value combines the entries of a first axis, which is taken for that of the rows."""
    if node.op in _REDUCTIONS:
        return 0 in node.params["axes"]
    if node.op == "sort":
        return node.params["dimension"] == 0
    if node.op == "dot_general":
        contracted, _ = node.params["dimension_numbers"]
        sides = [axes for operand, axes in zip(node.inputs, contracted, strict=True) if operand in from_inputs]
        return any(0 in axes for axes in sides)
    return node.op == "scatter-add"
