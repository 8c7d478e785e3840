"""Calls, branches and loops."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fitkit import compat
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.uses import CALLS, called_jaxpr, uses_of_loop_results
from fitkit.shipping.onnx.values import Value, is_static, working_dtype


def _call(scope: Scope, operation: Operation, *operands: Value) -> list[Value]:
    return scope.evaluate(called_jaxpr(operation.params), operands, operation.uses)


def _platform_index(scope: Scope, operation: Operation) -> Value:
    """Choose the branch that `lax.platform_dependent` takes on a CPU."""
    choices = enumerate(operation.params["platforms"])
    return Value.constant(next(index for index, names in choices if names is None or "cpu" in names), np.int32)


def _cond(scope: Scope, operation: Operation, index: Value, *operands: Value) -> list[Any]:
    branches = operation.params["branches"]
    if index.number is not None:
        return scope.evaluate(branches[index.number], operands, operation.uses)

    def choose_from(first: int, outer: Scope) -> list[Any]:
        if first == len(branches) - 1:
            return outer.evaluate(branches[first], operands, operation.uses)
        chosen, others = outer.nested(), outer.nested()
        _add_outputs(chosen, chosen.evaluate(branches[first], operands, operation.uses))
        _add_outputs(others, choose_from(first + 1, others))
        is_chosen = outer.node("Equal", index, index.scalar(first))
        count = sum(map(bool, operation.uses))
        names = outer.graph.node_with_results(
            "If", count, is_chosen, then_branch=chosen.graph, else_branch=others.graph
        )
        return _spread(names, operation, operation.uses)

    return choose_from(0, scope)


def _scan(scope: Scope, operation: Operation, *operands: Value) -> list[Any]:
    params = operation.params
    first, count = compat.scan_counts(params)
    constants, start, sequences = operands[:first], operands[first : first + count], operands[first + count :]
    if params["length"] == 0:
        return [
            *start,
            *(Value.zeros(like.shape, like.dtype) for like in operation.results[count:]),
        ]
    uses = uses_of_loop_results("scan", params, operation.uses)
    length = scope.node("Squeeze", scope.sizes([params["length"]]))

    body = scope.nested()
    turn, goes_on, carry = _add_loop_inputs(body, start, uses[:count])
    if params["reverse"]:
        turn = body.node("Sub", scope.node("Sub", length, np.int64(1)), turn)
    items = [
        whole and Value.named(body.node("Gather", scope.name_of(whole), turn), whole.shape[1:], whole.dtype)
        for whole in sequences
    ]
    body.graph.add_output(goes_on, "_goes_on", bool, ())
    _add_outputs(body, body.evaluate(params["jaxpr"], [*constants, *carry, *items], uses))

    initial = [scope.name_of(value) for value, used in zip(start, uses, strict=False) if used]
    names = scope.graph.node_with_results("Loop", sum(map(bool, uses)), length, np.True_, *initial, body=body.graph)
    results = _spread(names, operation, uses)
    if params["reverse"]:
        results[count:] = [stack and scope.apply(lambda x: jnp.flip(x, 0), stack) for stack in results[count:]]
    return results


def _while(scope: Scope, operation: Operation, *operands: Value) -> list[Any]:
    params = operation.params
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]
    condition_constants, body_constants, start = operands[:first], operands[first:second], operands[second:]
    uses = uses_of_loop_results("while", params, operation.uses)

    def condition(inside: Scope, carry: Sequence[Value]) -> Value:
        return inside.evaluate(params["cond_jaxpr"], [*condition_constants, *carry])[0]

    body = scope.nested()
    _, _, carry = _add_loop_inputs(body, start, uses)
    updated = body.evaluate(params["body_jaxpr"], [*body_constants, *carry], uses)
    is_running = condition(body, carry)
    if is_running.ndim:  # Under vmap each row has its own condition, and keeps its values once that is false.
        pairs = zip(updated, carry, strict=True)
        updated = [new and body.apply(_where_running, is_running, new, old) for new, old in pairs]
    _add_outputs(body, [body.apply(jnp.any, condition(body, updated)), *updated])

    starts = scope.name_of(scope.apply(jnp.any, condition(scope, start)))
    initial = [scope.name_of(value) for value, used in zip(start, uses, strict=True) if used]
    names = scope.graph.node_with_results("Loop", len(initial), "", starts, *initial, body=body.graph)
    return _spread(names, operation, uses)


def _where_running(is_running: Any, new: Any, old: Any) -> Any:
    return jnp.where(jnp.expand_dims(is_running, range(is_running.ndim, new.ndim)), new, old)


def _add_loop_inputs(body: Scope, start: Sequence[Value], uses: Sequence[object]) -> tuple[str, str, list[Any]]:
    """Declare the number of the turn, the loop's condition and the carried values that are needed."""
    turn = body.graph.add_input("_turn", np.int64, ())
    goes_on = body.graph.add_input("_condition", bool, ())
    declare = functools.partial(body.graph.add_input, "_carry")
    carry = [
        Value.of(declare(working_dtype(value.dtype), _declared_shape(value)), value) if used else None
        for value, used in zip(start, uses, strict=True)
    ]
    return turn, goes_on, carry


def _add_outputs(body: Scope, values: Sequence[Value | None]) -> None:
    for value in filter(None, values):
        body.graph.add_output(body.name_of(value), "_result", working_dtype(value.dtype), _declared_shape(value))


def _declared_shape(value: Value) -> list[int | None]:
    return [int(size) if is_static([size]) else None for size in value.shape]


def _spread(names: list[str], operation: Operation, uses: Sequence[object]) -> list[Any]:
    """Return a value for each result that is used, which `names` lists, and None for each of the others."""
    remaining = iter(names)
    return [
        Value.of(next(remaining), like) if used else None for like, used in zip(operation.results, uses, strict=True)
    ]


RULES: dict[str, Rule] = {
    **dict.fromkeys(CALLS, _call),
    "platform_index": _platform_index,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
