"""Finding each row's loss from a function that returns one number for the batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fitkit.base.trees import PyTree
from fitkit.losses.dependence import dependence_of
from fitkit.losses.rowwise import RowFunction
from fitkit.losses.sums import count_of
from fitkit.tracing.jaxpr import shape_of
from fitkit.tracing.rewriting import Rewriter
from fitkit.tracing.rows import Mixing


class LossesAlone(NamedTuple):
    """The loss of each row when it is a batch of its own.

    Attributes:
        losses: The losses.
        row_weights: How much each row counts in the batch's loss, or None if all count alike.
        is_valid: For each row, whether its loss means anything. Under a contrastive loss it does not.
    """

    losses: jax.Array
    row_weights: jax.Array | None
    is_valid: jax.Array


def losses_alone(function: RowFunction, outputs: PyTree, targets: PyTree, batch_loss: jax.Array) -> LossesAlone:
    """Call `function`, whose value for all the rows is `batch_loss`, on each row alone. JAX can trace this."""
    rows = count_of(outputs)
    mixing = dependence_of(function, outputs, targets).mixing
    batches_of_one = jax.tree.map(lambda array: array[:, None] if array.ndim else array, (outputs, targets))
    row_axes = jax.tree.map(lambda array: 0 if array.ndim else None, batches_of_one)
    try:
        losses = jax.vmap(function, row_axes)(*batches_of_one)
    except Exception:  # It has just worked on the whole batch, so it needs several rows.
        return LossesAlone(jnp.zeros(rows), None, jnp.zeros(rows, bool))
    if mixing is Mixing.RATIO:
        weights = jax.vmap(lambda *row: _divisor(function, *row), row_axes)(*batches_of_one)
        return LossesAlone(jnp.where(weights == 0, 0, losses), weights, jnp.ones(rows, bool))
    if mixing in (Mixing.NONE, Mixing.MEAN, Mixing.SUM):
        return LossesAlone(losses, None, jnp.ones(rows, bool))
    is_valid = jnp.isclose(losses.mean(), batch_loss, rtol=0, atol=1e-4 * abs(losses).mean(), equal_nan=True)
    if mixing is Mixing.POOLED:  # A row alone has an RMSE, which tells it from the others. It has no correlation.
        is_valid |= jnp.isfinite(losses).all() & (jnp.ptp(losses) > 0)
    return LossesAlone(losses, None, jnp.full(rows, is_valid))


def _divisor(function: RowFunction, outputs: PyTree, targets: PyTree) -> jax.Array:
    """Return what a ratio of two sums divides by, such as the number of positions that a mask keeps."""
    traced = jax.make_jaxpr(lambda: function(outputs, targets))()
    divisions = [
        equation
        for equation in traced.jaxpr.eqns
        if equation.primitive.name == "div"
        and not shape_of(equation.outvars[0])
        and not isinstance(equation.invars[1], core.Literal)
    ]
    divisors = [jnp.ones(())]

    def note_divisor(equation: core.JaxprEqn, operands: list[jax.Array]) -> None:
        if divisions and equation is divisions[-1]:
            divisors.append(operands[1])

    Rewriter(("div",), note_divisor).evaluate(traced, [])
    return divisors[-1]
