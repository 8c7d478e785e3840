"""The update rule of a model with phases: one step is one round of all of them, and is applied whole or not at all."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from fitkit.adapters.base import Weights, changed_among, same_type, with_changes
from fitkit.base.trees import PyTree
from fitkit.losses.sums import as_float
from fitkit.step import hyperparameters
from fitkit.step.clipping import global_norm
from fitkit.step.gradients import Differentiated, Gradients, Microbatches
from fitkit.step.objective import Sums
from fitkit.step.optimizers.optimizer import Optimizer
from fitkit.step.optimizers.rounding import measure_rounding
from fitkit.step.optimizers.rule import OptimizerRule
from fitkit.step.phases import Phased
from fitkit.step.pure_model import StepKeys
from fitkit.step.update import GRAD_NORM, Learned, TrainState, Update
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


class Optimized(NamedTuple):
    """What the optimizers have done so far in one step.

    Attributes:
        params: The parameters of all phases.
        states: The state of each phase's optimizer, by the phase's name.
        updates: For each parameter, the sum of its updates.
    """

    params: list[jax.Array]
    states: dict[str, optax.OptState]
    updates: list[jax.Array]

    @classmethod
    def start(cls, params: list[jax.Array], states: dict[str, optax.OptState]) -> "Optimized":
        """Return this before the first turn."""
        return cls(params, states, [jnp.zeros_like(as_float(param)) for param in params])


class Round(NamedTuple):
    """How far one step has come.

    Attributes:
        optimized: The parameters and the optimizers' states after the turns so far.
        variables: The model's other arrays after those turns.
        check: Whether all those turns were finite.
    """

    optimized: Optimized
    variables: list[jax.Array]
    check: FiniteCheck

    @classmethod
    def start(cls, weights: Weights, states: dict[str, optax.OptState]) -> "Round":
        """Return the round before its first turn."""
        check = FiniteCheck(overflowed=jnp.bool_(False), passed=jnp.bool_(True))
        return cls(Optimized.start(weights.params, states), weights.variables, check)

    @property
    def weights(self) -> Weights:
        """All of the model's arrays."""
        return Weights(self.optimized.params, self.variables)


# Gives the result of one phase's turns, given that of the phases before it.
_Commit: TypeAlias = Callable[[Optimized], Optimized]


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
        commits = []
        for number in range(len(self.phases)):
            done, report, commit = self._all_turns(number, done, batch, keys, hyper, before.loss_scale)
            reports.append(report)
            commits.append(commit)

        sums = self.objective.joined([report.sums for report in reports])
        if self.track_grad_norm:
            norm = jnp.sqrt(sum(report.squared_grad_norm for report in reports))
            sums["terms"][GRAD_NORM] = jnp.where(done.check.overflowed, 0, norm) * sums["weight"]
        loss = sum((report.loss for report in reports[1:]), reports[0].loss)
        changed = changed_among(done.variables, state.weights.variables)

        def learn(old: Learned) -> Learned:
            old_state = self.unflatten(old.update_leaves)
            optimized = Optimized.start(old.params, old_state.optimizer)
            for commit in commits:
                optimized = commit(optimized)
            named_params = self.model.named_params(optimized.params)
            new_state = self._with_published(old_state._replace(optimizer=optimized.states), named_params)
            leaves = self._leaves_like(new_state, old.update_leaves)
            return Learned(optimized.params, leaves, changed, measure_rounding(old.params, optimized.updates))

        return self._finish(state, learn, changed, done.check, loss, sums)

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
    ) -> tuple[Round, Gradients]:
        """Update one phase's parameters once. Whether the round is kept is decided at its end."""
        rule = self.rules[number]
        gradients = self._gradients(self.differentiated(number), rule, done.weights, batch, keys, scale)
        check_grads = rule.checks_grads(has_norm=self.track_grad_norm)
        own = check_finite(gradients.loss, gradients.grads, scale, check_grads=check_grads)
        check = FiniteCheck(done.check.overflowed | own.overflowed, done.check.passed & own.passed)
        optimized = self._optimize(number, gradients, hyper, done.optimized)
        if scale is not None:  # After an overflow the round is skipped, but the later turns' losses are still reported.
            params = jax.tree.map(
                functools.partial(jnp.where, check.overflowed), done.optimized.params, optimized.params
            )
            optimized = optimized._replace(params=params)
        return Round(optimized, with_changes(done.variables, gradients.changed), check), gradients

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
    ) -> tuple[Round, _Report, _Commit]:
        """Take all turns of one phase. Return their mean's report, and what applies them if the round is kept."""
        phase = self.phases[number]

        def turn(done: Round, repetition: ArrayLike) -> tuple[Round, Gradients]:
            return self.take_turn(number, done, batch, self._keys_of(keys, number, repetition), hyper, scale)

        def reported_turn(done: Round, repetition: ArrayLike) -> tuple[Round, _Report]:
            done, gradients = turn(done, repetition)
            return done, self._report_of(gradients)

        if phase.repeat > 1:
            done, reports = jax.lax.scan(reported_turn, done, jnp.arange(phase.repeat))
            return done, jax.tree.map(lambda values: values.mean(0), reports), lambda _: done.optimized
        done, gradients = turn(done, 0)
        if phase.optimizer.is_builtin:
            # Doing the update again in place is cheaper than keeping its state beside the old one and copying it.
            return done, self._report_of(gradients), functools.partial(self._optimize, number, gradients, hyper)
        return done, self._report_of(gradients), lambda _: done.optimized

    def _optimize(self, number: int, gradients: Gradients, hyper: jax.Array, before: Optimized) -> Optimized:
        """Apply one phase's optimizer."""
        phase = self.phases[number]
        params = self._params_of(number, before.params)
        old_state = before.states[phase.name]
        updates, state = self.rules[number].updates(
            params, old_state, gradients.grads, self._hyper_of(phase, hyper), gradients.loss, gradients.loss_fn
        )
        state = jax.tree.map(functools.partial(same_type, "A part of the optimizer's state"), state, old_state)
        params = self._constrained(optax.apply_updates(params, updates), phase.indices)
        new_params = dict(zip(phase.indices, jax.tree.leaves(params), strict=True))
        totals = {
            index: before.updates[index] + update.astype(before.updates[index].dtype)
            for index, update in zip(phase.indices, jax.tree.leaves(updates), strict=True)
        }
        states = {**before.states, phase.name: state}
        return Optimized(with_changes(before.params, new_params), states, with_changes(before.updates, totals))

    def _report_of(self, gradients: Gradients) -> _Report:
        norm = global_norm(gradients.grads) if self.track_grad_norm else jnp.zeros(())
        return _Report(gradients.loss, norm**2, gradients.sums)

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
