"""The update rule of a model with phases: one step is one round of all of them, and is applied whole or not at all."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from fitkit.adapters.base import Weights, same_type, with_changes
from fitkit.base.trees import PyTree
from fitkit.step import hyperparameters
from fitkit.step.clipping import global_norm
from fitkit.step.gradients import Differentiated, Microbatches
from fitkit.step.objective import Sums
from fitkit.step.optimizers.optimizer import Optimizer
from fitkit.step.optimizers.rounding import measure_rounding
from fitkit.step.optimizers.rule import OptimizerRule
from fitkit.step.phases import Phased
from fitkit.step.pure_model import StepKeys
from fitkit.step.update import GRAD_NORM, TrainState, Update
from fitkit.step.wrappers import FiniteCheck, LossScale, check_finite


class BoundPhase(NamedTuple):
    """A phase, bound to the model.

    Attributes:
        name: Its name.
        optimizer: Its optimizer.
        repeat: The number of its turns in a round.
        indices: Where its parameters are in `Weights.params`, which holds those of all phases.
        structure: The tree of its parameters, as its optimizer sees them.
    """

    name: str
    optimizer: Optimizer
    repeat: int
    indices: tuple[int, ...]
    structure: PyTreeDef


class Round(NamedTuple):
    """How far one step has come.

    Attributes:
        weights: The model's arrays after the turns so far.
        optimizers: The state of each phase's optimizer, by the phase's name.
        check: Whether all those turns were finite.
        updates: For each parameter, the sum of its updates in those turns.
    """

    weights: Weights
    optimizers: dict[str, optax.OptState]
    check: FiniteCheck
    updates: list[jax.Array]

    @classmethod
    def start(cls, weights: Weights, optimizers: dict[str, optax.OptState]) -> "Round":
        """Return the round before its first turn."""
        check = FiniteCheck(overflowed=jnp.bool_(False), passed=jnp.bool_(True))
        return cls(
            weights,
            optimizers,
            check,
            [jnp.zeros_like(param, jnp.result_type(param, jnp.float32)) for param in weights.params],
        )


class _Report(NamedTuple):
    """What is reported of a turn."""

    loss: jax.Array
    squared_grad_norm: jax.Array
    sums: Sums


@dataclass(frozen=True)
class PhasedUpdate(Update):
    """An `Update` whose optimizer state is a dict with an entry for each phase.

    Its `optimizer` is the one whose learning rate a step is given. The phases share the loss scale and the average.
    """

    objective: Phased = field(compare=False)
    phases: tuple[BoundPhase, ...] = ()

    @functools.cached_property
    def rules(self) -> tuple[OptimizerRule, ...]:
        specs = self.model.blueprint.weights.params
        return tuple(
            OptimizerRule(
                phase.optimizer,
                jax.tree.unflatten(phase.structure, [specs[index] for index in phase.indices]),
                tuple(self.is_decayed[index] for index in phase.indices),
                self.lr_scales and tuple(self.lr_scales[index] for index in phase.indices),
            )
            for phase in self.phases
        )

    def step(
        self, state: TrainState, seed: jax.Array, batch: Microbatches, hyper: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Run one round on a batch, and return the new state and the step's record, as `Update.step` does."""
        before = self.unflatten(state.update_leaves)
        keys = StepKeys(seed, state.step)
        done = Round.start(state.weights, before.optimizer)
        reports = []
        for number in range(len(self.phases)):
            done, report = self._all_turns(number, done, batch, keys, hyper, before.loss_scale)
            reports.append(report)

        sums = self.objective.joined([report.sums for report in reports])
        if self.track_grad_norm:
            norm = jnp.sqrt(sum(report.squared_grad_norm for report in reports))
            sums["terms"][GRAD_NORM] = jnp.where(done.check.overflowed, 0, norm) * sums["weight"]
        loss = sum((report.loss for report in reports[1:]), reports[0].loss)
        record = self._record(loss, sums, done.check, before.loss_scale)

        is_healthy = state.is_healthy & done.check.passed
        is_applied = is_healthy & ~done.check.overflowed
        after = before._replace(optimizer=done.optimizers)
        after = self._with_published(after, self.model.named_params(done.weights.params))
        weights, leaves = jax.tree.map(
            lambda new, old: old if new is old else jnp.where(is_applied, new, old),
            (done.weights, self._leaves_like(after, state.update_leaves)),
            (state.weights, state.update_leaves),
        )
        if (rounding := measure_rounding(state.weights.params, done.updates)) is not None:
            record["rounding"] = jnp.where(is_applied, rounding, 0)
        leaves = self._with_next_loss_scale(leaves, before.loss_scale, done.check, is_healthy)
        return TrainState(weights, leaves, state.step + is_healthy, is_healthy), record

    def turns(self, keys: StepKeys) -> Iterator[tuple[int, StepKeys]]:
        """Yield the number of the phase and the keys of each turn of a step, in order."""
        for number, phase in enumerate(self.phases):
            for repetition in range(phase.repeat):
                yield number, self._keys_of(keys, number, repetition)

    def differentiated(self, number: int) -> Differentiated:
        """Return the objective of the phase with this number, and its parameters."""
        phase = self.phases[number]
        return Differentiated(self.objective.phases[phase.name], self.model, phase.indices, phase.structure)

    def take_turn(
        self, number: int, done: Round, batch: Microbatches, keys: StepKeys, hyper: jax.Array, scale: LossScale | None
    ) -> tuple[Round, _Report]:
        """Update one phase's parameters once. Whether the round is kept is decided at its end."""
        phase = self.phases[number]
        rule = self.rules[number]
        gradients = self._gradients(self.differentiated(number), rule, done.weights, batch, keys, scale)
        check_grads = rule.checks_grads(has_norm=self.track_grad_norm)
        own = check_finite(gradients.loss, gradients.grads, scale, check_grads=check_grads)
        check = FiniteCheck(done.check.overflowed | own.overflowed, done.check.passed & own.passed)

        params = self._params_of(number, done.weights.params)
        old_state = done.optimizers[phase.name]
        own_hyper = self._hyper_of(phase, hyper)
        updates, state = rule.updates(params, old_state, gradients.grads, own_hyper, gradients.loss, gradients.loss_fn)
        state = jax.tree.map(functools.partial(same_type, "A part of the optimizer's state"), state, old_state)
        if scale is not None:  # The round will be skipped, but the later turns' losses are still reported.
            updates = jax.tree.map(lambda update: jnp.where(check.overflowed, 0, update), updates)

        new_params = dict(zip(phase.indices, jax.tree.leaves(optax.apply_updates(params, updates)), strict=True))
        weights = Weights(
            with_changes(done.weights.params, new_params), with_changes(done.weights.variables, gradients.changed)
        )
        own_updates = zip(phase.indices, jax.tree.leaves(updates), strict=True)
        totals = {
            index: done.updates[index] + update.astype(done.updates[index].dtype) for index, update in own_updates
        }
        norm = global_norm(gradients.grads) if self.track_grad_norm else jnp.zeros(())
        done = Round(weights, {**done.optimizers, phase.name: state}, check, with_changes(done.updates, totals))
        return done, _Report(gradients.loss, norm**2, gradients.sums)

    def optimizer_states(self, state: optax.OptState) -> list[optax.OptState]:
        return [state[phase.name] for phase in self.phases]

    def trial(self, params: list[jax.Array], state: optax.OptState, hyper: jax.Array) -> tuple[PyTree, optax.OptState]:
        states = {}
        for number, phase in enumerate(self.phases):
            own = self._params_of(number, params)
            own, states[phase.name] = self.rules[number].trial(own, state[phase.name], self._hyper_of(phase, hyper))
            params = with_changes(params, dict(zip(phase.indices, jax.tree.leaves(own), strict=True)))
        return self.model.named_params(params), states

    def _initial_optimizer_state(self, params: list[jax.Array], hyper: jax.Array) -> optax.OptState:
        return {
            phase.name: phase.optimizer.init(self._params_of(number, params), self._hyper_of(phase, hyper))
            for number, phase in enumerate(self.phases)
        }

    def _all_turns(
        self, number: int, done: Round, batch: Microbatches, keys: StepKeys, hyper: jax.Array, scale: LossScale | None
    ) -> tuple[Round, _Report]:
        """Take all turns of one phase, and report their mean."""
        repeat = self.phases[number].repeat

        def turn(done: Round, repetition: ArrayLike) -> tuple[Round, _Report]:
            return self.take_turn(number, done, batch, self._keys_of(keys, number, repetition), hyper, scale)

        if repeat == 1:
            return turn(done, 0)
        done, reports = jax.lax.scan(turn, done, jnp.arange(repeat))
        return done, jax.tree.map(lambda values: values.mean(0), reports)

    def _keys_of(self, keys: StepKeys, number: int, repetition: ArrayLike) -> StepKeys:
        return keys.for_turn(number + len(self.phases) * repetition)

    def _params_of(self, number: int, params: list[jax.Array]) -> PyTree:
        return self.rules[number].named([params[index] for index in self.phases[number].indices])

    def _hyper_of(self, phase: BoundPhase, hyper: jax.Array) -> jax.Array:
        """Return a phase's packed hyperparameters. Its learning rate keeps its ratio to the step's."""
        own = phase.optimizer
        values = hyperparameters.unpack(hyper)
        scheduled_lr = self.optimizer.lr
        lr = own.lr or 0.0 if scheduled_lr is None else values.lr * ((own.lr or 0.0) / scheduled_lr)
        values = values._replace(lr=lr, weight_decay=own.weight_decay or 0.0, grad_clip=own.grad_clip or 0.0)
        return jnp.array(values, hyper.dtype)
