"""The element-wise functions that ONNX lacks, or that runtimes compute with too few correct digits."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from fitkit.shipping.onnx.rules.elementwise import elementwise, written_as
from fitkit.shipping.onnx.scope import Operation, Rule, Scope
from fitkit.shipping.onnx.values import Value

# Sigmoid and 1 - Erf are quick, and right to 1e-7, but near 0 that leaves no correct digit. It is enough for a gate or
# an activation, which only these primitives read, but not for a logarithm or a quotient.
_GATING = {"mul", "sub"}


def _logistic(scope: Scope, operation: Operation, x: Value) -> Value:
    if operation.uses[0] <= _GATING:
        return elementwise(scope, "Sigmoid", x)
    return scope.apply(lambda x: 1 / (1 + jnp.exp(-x)), x)


def _erfc(scope: Scope, operation: Operation, x: Value) -> Value:
    return scope.apply((lambda x: 1 - lax.erf(x)) if operation.uses[0] <= _GATING else _erfc_with_tail, x)


def _erfc_with_tail(x: Any) -> Any:
    """Use Laplace's continued fraction where the result is small."""
    fraction = x
    for depth in range(16, 0, -1):
        fraction = x + depth / 2 / fraction
    return jnp.where(x > 1.75, jnp.exp(-x * x) / math.sqrt(math.pi) / fraction, 1 - lax.erf(x))


def _expm1(x: Any) -> Any:
    return jnp.tanh(x * 0.5) * (jnp.exp(x) + 1)


def _log1p(x: Any) -> Any:
    """Correct the logarithm, to first order, for what the addition has rounded away."""
    total = x + 1
    correction = (x - (total - 1)) / total
    return jnp.log(total) + jnp.where(jnp.isnan(correction), 0, correction)


def _atan2(y: Any, x: Any) -> Any:
    slope = jnp.where(abs(y) == abs(x), jnp.sign(abs(y)), abs(y / x))
    angle = jnp.where(_has_minus_sign(x), math.pi - jnp.arctan(slope), jnp.arctan(slope))
    return jnp.where(_has_minus_sign(y), -angle, angle)


def _has_minus_sign(x: Any) -> Any:
    return x + 1 / x < 0  # The reciprocal tells -0.0 from 0.0.


RULES: dict[str, Rule] = {
    "logistic": _logistic,
    "erfc": _erfc,
    "expm1": written_as(_expm1),
    "log1p": written_as(_log1p),
    "atan2": written_as(_atan2),
    "exp2": written_as(lambda x: 2.0**x),
    "log2": written_as(lambda x: jnp.log(x) / math.log(2)),
    "cbrt": written_as(lambda x: jnp.sign(x) * abs(x) ** (1 / 3)),
}
