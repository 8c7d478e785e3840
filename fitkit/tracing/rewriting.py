"""Replacing operations in a traced program, also within nested calls, loops and branches."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from fitkit import compat
from fitkit.tracing.jaxpr import equations

CONTAINERS = {
    "jit",
    "scan",
    "while",
    "cond",
    "checkpoint",
    "remat2",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
}


@dataclass(frozen=True)
class Rewriter:
    """`rule(equation, operands)` gives the result of an operation in `names`, or None to leave it as it is."""

    names: Collection[str]
    rule: Callable[[core.JaxprEqn, list[Any]], Any]

    def has_work(self, jaxpr: core.Jaxpr) -> bool:
        return any(equation.primitive.name in self.names for equation in equations(jaxpr))

    def rewrite(self, traced: Any) -> Any:
        """Return an equivalent of an open or closed jaxpr."""
        jaxpr = getattr(traced, "jaxpr", traced)
        if not self.has_work(jaxpr):
            return traced
        rewritten = jax.make_jaxpr(lambda *inputs: self.evaluate(traced, inputs))(*(v.aval for v in jaxpr.invars))
        return rewritten if isinstance(traced, core.ClosedJaxpr) else rewritten.jaxpr

    def evaluate(self, traced: Any, inputs: Sequence[Any]) -> list[Any]:
        """Run a jaxpr inside a trace."""
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                values.update(zip(equation.outvars, self._apply(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in self.names and (result := self.rule(equation, operands)) is not None:
            return [result]
        if primitive.name in CONTAINERS:
            params = {name: self._within(value) for name, value in params.items()}
        result = compat.bind(primitive, operands, params)
        return result if primitive.multiple_results else [result]

    def _within(self, parameter: Any) -> Any:
        if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            return self.rewrite(parameter)
        return tuple(map(self._within, parameter)) if type(parameter) is tuple else parameter
