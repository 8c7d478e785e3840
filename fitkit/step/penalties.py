"""Penalties: named scalars that are computed after the forward pass, and added to the loss."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp

from fitkit.adapters.base import ModelCopy
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.errors import ShapeError
from fitkit.losses.sums import as_float
from fitkit.metrics.names import check_distinct
from fitkit.step.objective import Scored
from fitkit.step.objective_batch import ObjectiveBatch, ObjectiveFunction, call_function, checked_function
from fitkit.step.pure_model import StepKeys

Penalties = Mapping[str, ObjectiveFunction]

_OWN_LOSS = "regularization"


def resolve_penalties(penalties: Penalties | None) -> dict[str, ObjectiveFunction]:
    """Check this argument of `fk.compile`."""
    if penalties is None:
        return {}
    if not isinstance(penalties, Mapping) or not all(isinstance(name, str) and name for name in penalties):
        raise TypeError(
            f'penalties is {penalties!r}, but it must be a dict of functions by name, such as {{"l1": function}}.'
        )
    check_distinct(penalties)
    return {name: checked_function(f"The penalty {name!r}", function) for name, function in penalties.items()}


def compute_penalties(
    penalties: Penalties, copy: ModelCopy, rows: Rows, keys: StepKeys, *, train: bool, outputs: PyTree = None
) -> dict[str, jax.Array]:
    """Return the value of each penalty, given the copy of the model that has just run on these rows."""
    sown: dict[str, list[PyTree]] = {}
    for name, _, values in copy.sown() if penalties else ():
        sown.setdefault(name, []).extend(values)

    def compute(number: int, name: str) -> jax.Array:
        what = f"The penalty {name!r}"
        batch = replace(ObjectiveBatch.of(rows, keys, train, number), outputs=outputs, sown=sown)
        return _as_scalar(what, copy.apply(lambda module: call_function(what, penalties[name], module, batch)))

    return {name: compute(number, name) for number, name in enumerate(penalties, 1)}


def with_penalties(scored: Scored, values: Mapping[str, jax.Array]) -> Scored:
    """Add the penalties to a batch's loss, and report each. Over several batches, each counts as its loss does."""
    if not values:
        return scored
    sums = scored.sums
    check_distinct([*sums.get("heads", ()), *sums["terms"], *values])
    weight = sums["weight"]
    totals = {name: values[name] * weight for name in sorted(values)}
    if "heads" in sums:  # The reported loss is then the sum of these entries' means.
        entries = {name: {"total": total, "share": total, "weight": weight} for name, total in totals.items()}
        sums = {**sums, "heads": sums["heads"] | entries}
    else:
        sums = {**sums, "terms": sums["terms"] | totals}
    return scored._replace(
        loss_sums=[*scored.loss_sums, *totals.values()],
        total_weights=[*scored.total_weights, *[weight] * len(totals)],
        sums={**sums, "loss": sum(totals.values(), sums["loss"])},
    )


def with_own_loss(scored: Scored, value: jax.Array | None) -> Scored:
    """Add what `ModelCopy.own_loss` returned to the first of a batch's losses, and report it as a penalty is."""
    if value is None:
        return scored
    first, *others = scored.loss_sums
    sums = with_penalties(scored, {_OWN_LOSS: value}).sums
    total = value * scored.total_weights[0]
    reported = [own + total if number == 0 else own for number, own in enumerate(scored.reported_sums)]
    return scored._replace(loss_sums=[first + total, *others], sums=sums, reported_sums=reported)


def _as_scalar(what: str, value: PyTree) -> jax.Array:
    if not (hasattr(value, "shape") or isinstance(value, int | float)):
        raise TypeError(f"{what} returned a {type(value).__name__}, but it must return a scalar.")
    if jnp.ndim(value):
        raise ShapeError(
            f"{what} returned shape {value.shape}, but it must return a scalar. End it with .mean() over the rows of "
            "a batch, or with .sum() over weights."
        )
    return as_float(value)
