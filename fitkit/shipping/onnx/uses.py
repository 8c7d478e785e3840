"""Which operations read each value of a jaxpr. A value that none reads, such as a spare random key, is left out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax.extend import core

from fitkit import compat
from fitkit.tracing.jaxpr import AnyJaxpr, open_jaxpr

# The names of the primitives that read a value.
Uses: TypeAlias = frozenset[str]
UNUSED: Uses = frozenset()
RETURNED: Uses = frozenset({"return"})

# The primitives that apply a nested jaxpr to their operands, once.
CALLS = (
    "jit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
)


def called_jaxpr(params: dict[str, Any]) -> AnyJaxpr:
    """Return the jaxpr that one of the `CALLS` applies."""
    return next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)


def uses_in(traced: AnyJaxpr, of_results: Sequence[Uses]) -> dict[core.Var, Uses]:
    """Return the uses of each variable that is needed, given those of the jaxpr's results."""
    jaxpr = open_jaxpr(traced)
    found: dict[core.Var, Uses] = {}

    def record(atoms: Sequence[Any], uses: Sequence[Uses]) -> None:
        for atom, new in zip(atoms, uses, strict=True):
            if new and not isinstance(atom, core.Literal):
                found[atom] = found.get(atom, UNUSED) | new

    record(jaxpr.outvars, of_results)
    for equation in reversed(jaxpr.eqns):
        of_outputs = [found.get(var, UNUSED) for var in equation.outvars]
        if any(of_outputs):
            record(equation.invars, _of_operands(equation, of_outputs))
    return found


def uses_of_loop_results(name: str, params: dict[str, Any], after_loop: Sequence[Uses]) -> list[Uses]:
    """Return the uses of the results of a loop's body, which include those by the later turns of the loop."""
    uses = list(after_loop)
    if name == "scan":
        body = params["jaxpr"]
        first, count = compat.scan_counts(params)
    else:
        body = params["body_jaxpr"]
        first, count = params["body_nconsts"], len(uses)
        by_condition = _of_inputs(params["cond_jaxpr"], [RETURNED])[params["cond_nconsts"] :]
        uses = _united(uses, by_condition)
    while True:
        by_next_turn = _of_inputs(body, uses)[first : first + count]
        updated = _united(uses[:count], by_next_turn) + uses[count:]
        if updated == uses:
            return uses
        uses = updated


def _of_operands(equation: core.JaxprEqn, of_results: list[Uses]) -> list[Uses]:
    name = equation.primitive.name
    params = equation.params
    if name in CALLS:
        return _of_inputs(called_jaxpr(params), of_results)
    if name == "cond":
        return [RETURNED, *_united(*(_of_inputs(branch, of_results) for branch in params["branches"]))]
    if name == "scan":
        first, count = compat.scan_counts(params)
        of_body = uses_of_loop_results(name, params, of_results)
        uses = _of_inputs(params["jaxpr"], of_body)
        uses[first : first + count] = of_body[:count]
        return uses
    if name == "while":
        of_carry = uses_of_loop_results(name, params, of_results)
        by_condition = _of_inputs(params["cond_jaxpr"], [RETURNED])[: params["cond_nconsts"]]
        by_body = _of_inputs(params["body_jaxpr"], of_carry)[: params["body_nconsts"]]
        return [*by_condition, *by_body, *of_carry]
    return [frozenset({name})] * len(equation.invars)


def _of_inputs(traced: AnyJaxpr, of_results: Sequence[Uses]) -> list[Uses]:
    found = uses_in(traced, of_results)
    return [found.get(var, UNUSED) for var in open_jaxpr(traced).invars]


def _united(*lists: Sequence[Uses]) -> list[Uses]:
    return [UNUSED.union(*uses) for uses in zip(*lists, strict=True)]
