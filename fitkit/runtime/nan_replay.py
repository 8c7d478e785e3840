"""Replaying a training step that was not finite, to find the phase, the layer or the term where that began."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fitkit.adapters.base import Path, Weights, dotted
from fitkit.base.text import short_list
from fitkit.base.trees import PyTree, named_arrays
from fitkit.data.batch import Rows
from fitkit.losses.sums import count_of
from fitkit.parallel.arrays import is_finite, put
from fitkit.step.gradients import Differentiated, Microbatches, stack_microbatches
from fitkit.step.objective import Objective, Scored
from fitkit.step.phased_update import PhasedUpdate, Round
from fitkit.step.pure_model import StepKeys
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


class FailedStep(NamedTuple):
    """All that a step was computed from.

    Attributes:
        weights: The weights before it.
        optimizer_state: The optimizer's state before it, or None if that is lost.
        batch: Its data.
        keys: Its seed and number.
        hyper: Its packed hyperparameters.
    """

    weights: Weights
    optimizer_state: optax.OptState | None
    batch: Microbatches
    keys: StepKeys
    hyper: np.ndarray


class _Turn(NamedTuple):
    """One update within a step. `ruined` has the parameters that it is known to have left not finite."""

    phase: str | None
    target: Differentiated
    weights: Weights
    keys: StepKeys
    ruined: Sequence[Path] = ()


class _LayerCall(NamedTuple):
    path: Path
    type_name: str
    is_in_range: bool


def first_fault(
    update: Update, step: FailedStep, params_after: list[jax.Array], eval_params: list[jax.Array] | None
) -> Fault:
    """Run a step again, layer by layer, and return the first thing in it that is not finite.

    Args:
        update: The update rule that took the step.
        step: The step.
        params_after: The parameters after the step.
        eval_params: The evaluation weights after the step, if the optimizer has such.
    """
    param_paths = update.model.blueprint.param_paths
    calls: list[_LayerCall] = []
    for phase, target, weights, turn_keys, ruined in _suspect_turns(update, step):
        for rows, keys in _microbatches(update, step.batch, turn_keys):
            calls, fault = _replay_batch(target, weights, rows, keys)
            if fault is not None:
                layer, finding = _allowing_for_missing_values(fault, target, weights, rows, keys)
                return Fault(layer, finding if phase is None else f"It began in the phase {phase!r}. {finding}")
        if ruined:
            names = short_list([dotted(path) for path in ruined])
            layer = dotted(_last_called(ruined, calls)[:-1])
            return Fault(layer, f"It began in the phase {phase!r}, whose optimizer ruined {names}.")
    if paths := _non_finite_among(param_paths, params_after):
        layer = dotted(_last_called(paths, calls)[:-1])
        finding = f"Its update, or an earlier one, ruined {short_list([dotted(path) for path in paths])}"
        return Fault(layer, f"{finding}{_phases_that_train(update, paths)}.")
    if eval_params and (paths := _non_finite_among(param_paths, eval_params)):
        names = short_list([dotted(path) for path in paths])
        return Fault(None, f"The weights that train are finite, but eval_params gives NaN or infinity for {names}.")
    return Fault(None, "A replay of it is finite, so the cause is near the limit of the floats' range.")


def _suspect_turns(update: Update, step: FailedStep) -> Iterator[_Turn]:
    """Yield the updates within a step, in order. Each takes a compilation to replay, so sound ones are left out."""
    if not isinstance(update, PhasedUpdate):
        yield _Turn(None, update.differentiated(0), step.weights, step.keys)
        return
    done = Round.start(step.weights, step.optimizer_state or {})
    take_turn = jax.jit(lambda *arguments: update.take_turn(*arguments)[0], static_argnums=0)
    paths = update.model.blueprint.param_paths
    never_finite = _non_finite_among(paths, step.weights.params)
    for number, keys in update.turns(step.keys):
        turn = _Turn(update.phases[number].name, update.differentiated(number), done.weights, keys)
        if step.optimizer_state is None:
            yield turn
            continue
        with update.model.devices.tracing():
            done = take_turn(number, done, step.batch, keys, step.hyper, None)
        done = jax.tree.map(lambda array: put(array, None), done)
        ruined = [path for path in _non_finite_among(paths, done.weights.params) if path not in never_finite]
        if ruined or not done.check.passed:
            yield turn._replace(ruined=ruined)


def _phases_that_train(update: Update, paths: list[Path]) -> str:
    if not isinstance(update, PhasedUpdate):
        return ""
    param_paths = update.model.blueprint.param_paths
    names = [repr(phase.name) for phase in update.phases if any(param_paths[index] in paths for index in phase.indices)]
    return f", in the phase {' or '.join(names)}"


def _replay_batch(
    target: Differentiated, weights: Weights, rows: Rows, keys: StepKeys
) -> tuple[list[_LayerCall], Fault | None]:
    rows = target.objective.prepare(target.model, weights, jax.tree.map(jnp.asarray, rows), keys)
    calls = _layer_calls(target, weights, rows, keys)
    return calls, _fault_in_batch(target, weights, rows, keys, calls)


def _allowing_for_missing_values(
    fault: Fault, target: Differentiated, weights: Weights, rows: Rows, keys: StepKeys
) -> Fault:
    """Blame the values in the data that are not finite, if the step is sound without them."""
    names = [name for name, array in named_arrays(rows.x, rows.y).items() if not is_finite(array)]
    if not names:
        return fault
    filled = jax.tree.map(lambda array: jnp.nan_to_num(array, posinf=0, neginf=0), rows)
    _, other_fault = _replay_batch(target, weights, filled, keys)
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


def _layer_calls(target: Differentiated, weights: Weights, rows: Rows, keys: StepKeys) -> list[_LayerCall]:
    """Run the model without compiling it, and return its layers in the order in which they returned."""
    calls = []

    def observe(path: Path, type_name: str, result: PyTree) -> None:
        calls.append(_LayerCall(path, type_name, _is_in_range(result, target.model.precision)))

    observed = replace(target.model, precision="float32", weight_specs=None, observer=observe)
    target.objective.variables_after(observed, weights, rows, keys)
    return calls


def _fault_in_batch(
    target: Differentiated, weights: Weights, batch: Rows, keys: StepKeys, calls: list[_LayerCall]
) -> Fault | None:
    def score(params: PyTree) -> Scored:
        return target.objective(target.model, target.with_params(weights, params), batch, keys)

    def loss_of(params: PyTree) -> tuple[jax.Array, Scored]:
        scored = score(params)
        return scored.loss(), scored

    params = target.params_of(weights)
    (loss, scored), grads = jax.jit(jax.value_and_grad(loss_of, has_aux=True))(params)
    if not is_finite(loss):
        return _fault_in_forward_pass(batch.x, calls, target.model.precision) or _fault_in_loss(
            target.objective, scored
        )
    param_paths = [target.model.blueprint.param_paths[index] for index in target.indices]
    paths = _non_finite_among(param_paths, jax.tree.leaves(grads))
    if not paths:
        return None
    last = _last_called(paths, calls)
    finding = (
        f"The loss is {loss:.4g}; going backwards, the first gradient that is not finite is that of {dotted(last)}."
    )
    titles = target.objective.loss_titles
    for number, title in enumerate(titles if len(titles) > 1 else []):
        own_grads = jax.jit(jax.grad(lambda params, number=number: score(params).loss_sums[number]))(params)
        if not all(map(is_finite, jax.tree.leaves(own_grads))):
            return Fault(dotted(last[:-1]), f"{finding} {title} gives it.")
    return Fault(dotted(last[:-1]), finding)


def _fault_in_forward_pass(x: PyTree, calls: list[_LayerCall], precision: str) -> Fault | None:
    if not _is_in_range(x, precision):
        return Fault(None, "The inputs themselves are not finite, or too large for the precision.")
    for call in calls:
        if not call.is_in_range:
            where = f"layer {dotted(call.path)}" if call.path else "the module's own code"
            finding = f"The first output that is not finite is that of {where} ({call.type_name})."
            return Fault(dotted(call.path), finding)
    return None


def _fault_in_loss(objective: Objective, scored: Scored) -> Fault:
    """Name the loss or the penalty that is not finite, and any such term that it reports."""
    title = next(
        (title for title, total in zip(objective.loss_titles, scored.loss_sums, strict=True) if not is_finite(total)),
        "The sum of the losses",
    )
    culprit = title[0].lower() + title[1:] if len(scored.loss_sums) > 1 or not objective.heads else "the loss"
    finding = f"The model's outputs are finite, so {culprit} itself made it."
    terms = scored.sums["terms"]
    if names := [name for name in terms if name not in objective.penalties and not is_finite(terms[name])]:
        finding += f" Not finite among its terms: {short_list(names)}."
    return Fault(None, finding)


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


def _non_finite_among(paths: list[Path], arrays: list[jax.Array]) -> list[Path]:
    """Given an array for each path, return the paths of those that are not finite."""
    return [path for path, array in zip(paths, arrays, strict=True) if not is_finite(array)]


def _last_called(param_paths: Sequence[Path], calls: list[_LayerCall]) -> Path:
    """Return the parameter whose layer ran last. A gradient that is not finite spoils those of all earlier layers."""
    order = {call.path: number for number, call in enumerate(calls) if call.path}
    return max(param_paths, key=lambda path: order.get(path[:-1], -1))
