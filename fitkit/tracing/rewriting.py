"""Replacing operations in a jaxpr, also within nested calls, loops and branches."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax.extend import core, source_info_util

from fitkit import compat
from fitkit.tracing.jaxpr import AnyJaxpr, Atom, constants_of, equations, open_jaxpr

# Given an equation and its operands, a rule returns the equation's result, or None to leave the equation as it is.
Rule: TypeAlias = Callable[[core.JaxprEqn, list[jax.Array]], jax.Array | None]

# The primitives whose nested jaxprs are rewritten too.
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
    """Runs a jaxpr inside a trace, with a rule in place of some of its primitives.

    Attributes:
        names: The names of the primitives to replace. Each must have a single result.
        rule: The function that computes their results.
        companions: The names of further primitives to replace, but only in a jaxpr that is rewritten anyway.
    """

    names: Collection[str]
    rule: Rule
    companions: Collection[str] = ()

    def has_work(self, jaxpr: core.Jaxpr) -> bool:
        """Return whether a jaxpr has any of the primitives to replace, at any depth."""
        return any(equation.primitive.name in self.names for equation in equations(jaxpr))

    def rewrite(self, traced: AnyJaxpr) -> AnyJaxpr:
        """Return a jaxpr with the rule applied. It is open or closed, as `traced` is."""
        jaxpr = open_jaxpr(traced)
        if not self.has_work(jaxpr):
            return traced
        input_types = [var.aval for var in jaxpr.invars]
        # This must stay a lambda: the traced function's name can enter a fingerprint, which checkpoints store.
        rewritten = jax.make_jaxpr(lambda *inputs: self.evaluate(traced, inputs))(*input_types)
        return rewritten if isinstance(traced, core.ClosedJaxpr) else rewritten.jaxpr

    def evaluate(self, traced: AnyJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Return the results of a jaxpr for these inputs, with the rule applied. Call this inside a trace."""
        jaxpr = open_jaxpr(traced)
        values = dict(zip(jaxpr.constvars, constants_of(traced), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Atom) -> jax.Array:
            return var.val if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            operands = [read(var) for var in equation.invars]
            # The new equation keeps the line of the user's code, for messages to name.
            with equation.ctx.manager, source_info_util.user_context(equation.source_info.traceback):
                results = self._evaluate_equation(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _evaluate_equation(self, equation: core.JaxprEqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
        primitive = equation.primitive
        if primitive.name in self.names or primitive.name in self.companions:
            replacement = self.rule(equation, operands)
            if replacement is not None:
                return [replacement]
        params = equation.params
        if primitive.name in CONTAINERS:
            params = {name: self._rewrite_parameter(value) for name, value in params.items()}
        result = compat.bind(primitive, operands, params)
        return result if primitive.multiple_results else [result]

    def _rewrite_parameter(self, parameter: Any) -> Any:
        if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            return self.rewrite(parameter)
        if type(parameter) is tuple:  # The branches of a `cond`, for example. Named tuples must keep their type.
            return tuple(self._rewrite_parameter(item) for item in parameter)
        return parameter
