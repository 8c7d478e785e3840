"""What a user's loss function or objective may return, and how that becomes a loss for each row."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fitkit.base.tasks import same_but_for_trailing_ones
from fitkit.base.trees import PyTree
from fitkit.errors import ShapeError
from fitkit.losses.sums import as_float, per_row


class Weighted(NamedTuple):
    """A loss that means `sum(values * weights) / sum(weights)`. Return it from a loss function or an objective.

    Both sums run over a whole set, and over all batches of an accumulated step. So unlike a division of your own, the
    result does not depend on how the rows are cut into batches. A value whose weight is 0 adds nothing.

    Args:
        values: The loss of each row, or of each position, such as a token. The rows are on the first axis.
        weights: How much each value counts, in the same shape: a mask, or numbers that are not negative.

    >>> def masked_error(outputs, targets):
    ...     return Weighted((outputs - targets) ** 2, targets != 0)
    """

    values: ArrayLike
    weights: ArrayLike


class RowLosses(NamedTuple):
    """The loss of each row of a batch.

    Attributes:
        losses: Each row's mean loss, or a scalar if a user's function returned the batch's mean.
        row_weights: How much each row counts, as a result of class weights, ignored positions or `Weighted`. None
            means that all count equally. The data's own row weights are not included.
        terms: Further values that a user's function returned for the logs, by name.
    """

    losses: jax.Array
    row_weights: jax.Array | None = None
    terms: Mapping[str, "RowLosses"] = {}


def read_result(what: str, result: PyTree, rows: int) -> RowLosses:
    """Return the row losses that a function's result stands for.

    Args:
        what: The function, as the subject of an error message.
        result: Values or a `Weighted`, alone or paired with a dict of further terms in the same forms.
        rows: The number of rows in the batch.
    """
    losses, terms = split_result(result)
    by_name = {name: _read_values(f"The term {name!r}", term, rows) for name, term in terms.items()}
    return _read_values(what, losses, rows)._replace(terms=by_name)


def split_result(result: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """Return a function's losses, and its further terms by name."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], {str(name): term for name, term in result[1].items()}
    return result, {}


def weighted_row_means(losses: jax.Array, weights: jax.Array) -> RowLosses:
    """Return each row's weighted mean over its positions, and the sum of its weights."""
    position_axes = tuple(range(1, losses.ndim))
    row_weights = weights.sum(position_axes)
    totals = jnp.where(weights > 0, losses * weights, 0).sum(position_axes)
    return RowLosses(totals / jnp.where(row_weights > 0, row_weights, 1), row_weights)


def checked_arrays(what: str, weighted: Weighted) -> tuple[jax.Array, jax.Array]:
    """Return the values and the weights as floats of one shape. A negative weight makes its value NaN."""
    values, weights = map(as_float, weighted)
    if not same_but_for_trailing_ones(values.shape, weights.shape):
        raise ShapeError(
            f"{what} returned Weighted values of shape {values.shape} and weights of shape {weights.shape}, but each "
            "value needs a weight of its own. Take the mean or the sum over the axes that the weights lack, as in "
            "values.mean(-1), or use jnp.broadcast_to(weights, values.shape)."
        )
    weights = weights.reshape(values.shape)
    if jnp.issubdtype(jnp.result_type(weighted.weights), jnp.bool_):
        return values, weights
    zero_or_nan = jnp.sqrt(jnp.minimum(jax.lax.stop_gradient(weights), 0))
    return values + zero_or_nan, jnp.where(weights >= 0, weights, 1)


def _read_values(what: str, values: PyTree, rows: int) -> RowLosses:
    if not isinstance(values, Weighted):
        return RowLosses(per_row(what, values, rows))
    losses, weights = checked_arrays(what, values)
    if losses.shape[:1] != (rows,):
        raise ShapeError(
            f"{what} returned Weighted values of shape {losses.shape} for a batch of {rows} rows. Keep the rows on "
            "the first axis, and leave the sums to fitkit."
        )
    return weighted_row_means(losses, weights)
