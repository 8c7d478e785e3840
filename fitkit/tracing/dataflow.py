"""A jaxpr as one flat graph of values, in which questions such as "what does the loss depend on?" are short walks.

Nested calls are inlined. The value that a loop carries, and the result of a branch, is a "merge" of the values that
it may take, so the graph of a loop has a cycle.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fitkit import compat
from fitkit.tracing.jaxpr import AnyJaxpr, ArrayType, Atom, constants_of, open_jaxpr

# The operations that only move or cast the numbers of their first operand.
REARRANGEMENTS = frozenset(
    {
        "broadcast_in_dim",
        "convert_element_type",
        "copy",
        "custom_derivative",
        "dynamic_slice",
        "gather",
        "name",
        "reshape",
        "reshard",
        "rev",
        "sharding_constraint",
        "slice",
        "split",
        "squeeze",
        "transpose",
    }
)
# The primitives that apply a nested jaxpr to their operands, once.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}


@dataclass(eq=False)
class Node:
    """One value in a program.

    Attributes:
        op: The name of the primitive that computes it, or else "input", "constant" or "merge". The result of a
            function with a derivative of its own is a "custom_derivative" of its value and the function's arguments.
        type: Its shape and dtype.
        inputs: The values that it is computed from.
        params: The primitive's parameters. The values that go into one scan's body all have that scan's.
        calls: The names of the nested calls that it is computed in, such as "_bernoulli", the outermost first.
        value: The value of a constant.
        place: Which of its primitive's results it is.
    """

    op: str
    type: ArrayType
    inputs: list["Node"] = field(default_factory=list, repr=False)
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)
    calls: tuple[str, ...] = ()
    value: Any = None
    place: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which is () for a value that is not an array."""
        return getattr(self.type, "shape", ())

    @property
    def is_inexact(self) -> bool:
        """Whether it holds floating-point or complex numbers."""
        return hasattr(self.type, "dtype") and jnp.issubdtype(self.type.dtype, jnp.inexact)

    def source(self) -> "Node":
        """Return the value whose numbers this one holds, from before any reshaping, slicing or casting."""
        node = self
        while node.op in REARRANGEMENTS:
            node = node.inputs[0]
        return node

    def scalar(self) -> float | None:
        """Return the number, if this is a real constant that has just one, and otherwise None."""
        node = self.source()
        if node.op != "constant" or node.shape or not jnp.isdtype(node.type.dtype, ("integral", "real floating")):
            return None
        return float(np.asarray(node.value))


class Graph(NamedTuple):
    """A whole program.

    Attributes:
        inputs: Its arguments, in the jaxpr's order.
        outputs: Its results, in the jaxpr's order.
        nodes: All values. Each comes after its inputs, except for a merge in a loop.
        has_effects: Whether it does anything besides computing values, such as calling back into Python.
    """

    inputs: list[Node]
    outputs: list[Node]
    nodes: list[Node]
    has_effects: bool = False


def graph_of(traced: AnyJaxpr) -> Graph:
    """Return the flat graph of a jaxpr."""
    builder = _Builder()
    inputs = [builder.add(Node("input", var.aval)) for var in open_jaxpr(traced).invars]
    return Graph(inputs, builder.inline(traced, inputs, ()), builder.nodes, bool(open_jaxpr(traced).effects))


def ancestors(starts: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Return the values that `starts` are computed from, and themselves. The walk ends where `through` is false."""
    found = set(starts)
    pending = list(found)
    while pending:
        node = pending.pop()
        if through(node):
            new = set(node.inputs) - found
            found |= new
            pending += new
    return found


def descendants(graph: Graph, starts: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Return `starts`, and the values that are computed from them by way of nodes for which `through` is true."""
    users: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        for operand in node.inputs:
            users.setdefault(operand, []).append(node)
    found = set(starts)
    pending = list(found)
    while pending:
        new = {user for user in users.get(pending.pop(), ()) if user not in found and through(user)}
        found |= new
        pending += new
    return found


class _Builder:
    """Collects the nodes of a jaxpr and of all that are nested in it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def inline(self, traced: AnyJaxpr, inputs: Sequence[Node], calls: tuple[str, ...]) -> list[Node]:
        """Add the nodes of a jaxpr that is applied to `inputs`, and return its results."""
        jaxpr = open_jaxpr(traced)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        values = dict(zip(jaxpr.constvars, constants_of(traced), strict=False))
        for var in jaxpr.constvars:
            known[var] = self.add(Node("constant", var.aval, value=values.get(var)))

        def read(var: Atom) -> Node:
            return self.add(Node("constant", var.aval, value=var.val)) if isinstance(var, core.Literal) else known[var]

        for equation in jaxpr.eqns:
            results = self._results_of(equation, [read(var) for var in equation.invars], calls)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _results_of(self, equation: core.JaxprEqn, operands: list[Node], calls: tuple[str, ...]) -> list[Node]:
        op = equation.primitive.name
        params = equation.params
        if op == "scan":
            return self._scan(equation, operands, calls)
        if op == "while":
            return self._while(params, operands, calls)
        if op == "cond":
            branches = [self.inline(branch, operands[1:], calls) for branch in params["branches"]]
            by_result = zip(equation.outvars, *branches, strict=True)
            return [self._merge(var.aval, [*choices, operands[0]], calls) for var, *choices in by_result]
        if op in _CALLS:
            body = params.get("jaxpr") or params["call_jaxpr"]
            results = self.inline(body, operands, (*calls, params.get("name", op)))
            if op.startswith("custom_"):  # Its derivative may use any operand, whatever its value does.
                return [
                    self.add(Node("custom_derivative", node.type, [node, *operands], {}, calls)) for node in results
                ]
            return results
        places = enumerate(equation.outvars)
        return [self.add(Node(op, var.aval, operands, params, calls, place=place)) for place, var in places]

    def _merge(self, array_type: ArrayType, choices: list[Node], calls: tuple[str, ...]) -> Node:
        return self.add(Node("merge", array_type, choices, calls=calls))

    def _scan(self, equation: core.JaxprEqn, operands: list[Node], calls: tuple[str, ...]) -> list[Node]:
        body = equation.params["jaxpr"]
        constant_count, carry_count = compat.scan_counts(equation.params)
        pairs = zip(open_jaxpr(body).invars[constant_count:], operands[constant_count:], strict=True)
        changing = [self.add(Node("merge", var.aval, [operand], equation.params, calls)) for var, operand in pairs]
        results = self.inline(body, [*operands[:constant_count], *changing], calls)
        for carry, result in zip(changing[:carry_count], results, strict=False):
            carry.inputs.append(result)
        return [self._merge(var.aval, [result], calls) for var, result in zip(equation.outvars, results, strict=True)]

    def _while(self, params: Mapping[str, Any], operands: list[Node], calls: tuple[str, ...]) -> list[Node]:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        carries = [self._merge(operand.type, [operand], calls) for operand in operands[carry_start:]]
        goes_on = self.inline(params["cond_jaxpr"], [*operands[:body_start], *carries], calls)
        results = self.inline(params["body_jaxpr"], [*operands[body_start:carry_start], *carries], calls)
        for carry, result in zip(carries, results, strict=True):
            carry.inputs += [result, *goes_on]
        return carries
