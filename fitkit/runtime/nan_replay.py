"""Replaying a training step that was not finite, to find the layer where that began."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Path, Weights, dotted
from fitkit.base.text import short_list
from fitkit.base.trees import PyTree, named_arrays
from fitkit.data.batch import Rows
from fitkit.losses.sums import count_of
from fitkit.parallel.arrays import is_finite
from fitkit.step.gradients import Microbatches, stack_microbatches
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.step.update import Update

MISSING_VALUES_ADVICE = (
    "allow_nan=True only lets such values through, and this model and loss do not handle them. Fill them in, drop "
    "their rows, or replace them with jnp.nan_to_num before any arithmetic."
)


class Fault(NamedTuple):
    """Where a step stopped being finite.

    Attributes:
        layer: The dotted path of the layer, or None if no layer is to blame.
        finding: A sentence for the error message.
    """

    layer: str | None
    finding: str


class _LayerCall(NamedTuple):
    path: Path
    type_name: str
    is_in_range: bool


def first_fault(
    update: Update,
    weights: Weights,
    batch: Microbatches,
    keys: StepKeys,
    params_after: list[jax.Array],
    eval_params: list[jax.Array] | None,
) -> Fault:
    """Run a step again, layer by layer, and return the first thing in it that is not finite.

    Args:
        update: The update rule that took the step.
        weights: The weights before the step.
        batch: The step's data.
        keys: The step's seed and number.
        params_after: The parameters after the step.
        eval_params: The evaluation weights after the step, if the optimizer has such.
    """
    model = update.model
    calls: list[_LayerCall] = []
    for rows, own_keys in _microbatches(update, batch, keys):
        calls, fault = _replay_batch(update, weights, rows, own_keys)
        if fault is not None:
            return _allowing_for_missing_values(fault, update, weights, rows, own_keys)
    if paths := _non_finite_paths(model, params_after):
        layer = dotted(_last_called(paths, calls)[:-1])
        return Fault(layer, f"Its update, or an earlier one, ruined {short_list([dotted(path) for path in paths])}.")
    if eval_params and (paths := _non_finite_paths(model, eval_params)):
        names = short_list([dotted(path) for path in paths])
        return Fault(None, f"The weights that train are finite, but eval_params gives NaN or infinity for {names}.")
    return Fault(None, "A replay of it is finite, so the cause is near the limit of the floats' range.")


def _replay_batch(
    update: Update, weights: Weights, rows: Rows, keys: StepKeys
) -> tuple[list[_LayerCall], Fault | None]:
    rows = update.objective.prepare(update.model, weights, jax.tree.map(jnp.asarray, rows), keys)
    calls = _layer_calls(update.model, weights, rows.x, keys)
    return calls, _fault_in_batch(update, weights, rows, keys, calls)


def _allowing_for_missing_values(fault: Fault, update: Update, weights: Weights, rows: Rows, keys: StepKeys) -> Fault:
    """Blame the values in the data that are not finite, if the step is sound without them."""
    names = [name for name, array in named_arrays(rows.x, rows.y).items() if not is_finite(array)]
    if not names:
        return fault
    filled = jax.tree.map(lambda array: jnp.nan_to_num(array, posinf=0, neginf=0), rows)
    _, other_fault = _replay_batch(update, weights, filled, keys)
    if other_fault is not None:
        return other_fault
    return Fault(None, f"In that batch, {short_list(names)} has NaN or infinity. {MISSING_VALUES_ADVICE}")


def _microbatches(update: Update, batch: Microbatches, keys: StepKeys) -> Iterator[tuple[Rows, StepKeys]]:
    if update.accumulate == 1:
        assert isinstance(batch, Rows)
        yield batch, keys
        return
    number = 0
    for stack in stack_microbatches(batch, update.batch_size):
        for index in range(count_of(stack)):
            yield jax.tree.map(lambda array, index=index: array[index], stack), keys.for_microbatch(number)
            number += 1


def _layer_calls(model: PureModel, weights: Weights, x: PyTree, keys: StepKeys) -> list[_LayerCall]:
    """Call the model without compiling it, and return its layers in the order in which they returned."""
    calls = []

    def observe(path: Path, type_name: str, result: PyTree) -> None:
        calls.append(_LayerCall(path, type_name, _is_in_range(result, model.precision)))

    copy = model.blueprint.build(weights, True, keys.streams())
    with copy.watching(observe):
        copy.call(x)
    return calls


def _fault_in_batch(
    update: Update, weights: Weights, batch: Rows, keys: StepKeys, calls: list[_LayerCall]
) -> Fault | None:
    def loss_of(params: list[jax.Array]) -> jax.Array:
        return update.objective(update.model, weights._replace(params=params), batch, keys).loss()

    loss, grads = jax.jit(jax.value_and_grad(loss_of))(weights.params)
    if not is_finite(loss):
        return _fault_in_forward_pass(batch.x, calls, update.model.precision)
    paths = _non_finite_paths(update.model, grads)
    if not paths:
        return None
    last = _last_called(paths, calls)
    return Fault(
        dotted(last[:-1]),
        f"The loss is {loss:.4g}; going backwards, the first gradient that is not finite is that of {dotted(last)}.",
    )


def _fault_in_forward_pass(x: PyTree, calls: list[_LayerCall], precision: str) -> Fault:
    if not _is_in_range(x, precision):
        return Fault(None, "The inputs themselves are not finite, or too large for the precision.")
    for call in calls:
        if not call.is_in_range:
            where = f"layer {dotted(call.path)}" if call.path else "the module's own code"
            finding = f"The first output that is not finite is that of {where} ({call.type_name})."
            return Fault(dotted(call.path), finding)
    return Fault(None, "The model's outputs are finite, so the loss itself made it.")


def _is_in_range(tree: PyTree, precision: str) -> bool:
    """Return whether all floats would be finite at this precision. Those inside a scan or a jit cannot be seen."""
    # The precision "float32" leaves each array in its own type, which may be float64.
    largest = float(jnp.finfo(np.float64 if precision == "float32" else precision).max)
    for leaf in jax.tree.leaves(tree):
        is_visible = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if (
            is_visible
            and jnp.issubdtype(leaf.dtype, jnp.floating)
            and not (abs(np.asarray(leaf, float)) <= largest).all()
        ):
            return False
    return True


def _non_finite_paths(model: PureModel, arrays: list[jax.Array]) -> list[Path]:
    """Given an array for each trained parameter, return the paths of those that are not finite."""
    return [path for path, array in zip(model.blueprint.param_paths, arrays, strict=True) if not is_finite(array)]


def _last_called(param_paths: list[Path], calls: list[_LayerCall]) -> Path:
    """Return the parameter whose layer ran last. A gradient that is not finite spoils those of all earlier layers."""
    order = {call.path: number for number, call in enumerate(calls) if call.path}
    return max(param_paths, key=lambda path: order.get(path[:-1], -1))
