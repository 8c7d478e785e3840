"""Mixed precision: 16-bit matrix products and convolutions in a model that is otherwise unchanged.

Casting the inputs and weights would not be enough, since BatchNorm, embeddings and recurrent cells return float32.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from fitkit.base.trees import PyTree
from fitkit.tracing.jaxpr import PRODUCTS, ArrayType
from fitkit.tracing.rewriting import Rewriter

PRECISIONS = ("float32", "bfloat16", "float16")


def with_products_in(precision: str, function: Callable[[], PyTree]) -> PyTree:
    """Return `function()`, with its matrix products and convolutions computed in `precision`.

    Each result is cast back to the type that it had. A product that asks for the highest precision keeps it.
    """
    if precision == "float32":
        return function()

    def narrow_product(equation: core.JaxprEqn, operands: list[jax.Array]) -> jax.Array | None:
        result_type: ArrayType = equation.outvars[0].aval
        if not jnp.issubdtype(result_type.dtype, jnp.floating) or "HIGHEST" in str(equation.params["precision"]):
            return None
        narrow_operands = [jnp.asarray(operand, precision) for operand in operands]
        params = {**equation.params, "preferred_element_type": jnp.dtype(precision)}
        return equation.primitive.bind(*narrow_operands, **params).astype(result_type.dtype)

    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = Rewriter(PRODUCTS, narrow_product).evaluate(traced, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
