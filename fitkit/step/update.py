"""The update rule: one training step as a pure function of the state and a batch.

A step takes the gradients (`gradients.py`), undoes the loss scale and checks that they are finite (`wrappers.py`),
clips them (`clipping.py`), applies the optimizer (`optimizers/`), and updates the moving average (`wrappers.py`).
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from fitkit.adapters.base import Filter, Leaf, Weights, same_type, with_changes
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.metrics.totals import pack
from fitkit.step import hyperparameters
from fitkit.step.clipping import global_norm
from fitkit.step.gradients import Gradients, Microbatches, accumulated_gradients, batch_gradients, stack_microbatches
from fitkit.step.objective import Objective
from fitkit.step.optimizers import traits
from fitkit.step.optimizers.eval_params import EvalParams, eval_params_of, has_known_eval_params
from fitkit.step.optimizers.optimizer import Optimizer
from fitkit.step.optimizers.protocol import conjugated
from fitkit.step.optimizers.rounding import measure_rounding, no_rounding
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.step.wrappers import FiniteCheck, LossScale, MovingAverage, apply_if, check_finite
from fitkit.tracing.strictness import tolerating_nan

GRAD_NORM = "grad_norm"


@dataclass(frozen=True)
class UpdateOptions:
    """The arguments of `fk.compile` that say how the parameters are updated. Its docstring explains them."""

    optimizer: Optimizer
    accumulate: int = 1
    trainable: Filter | None = None
    lr_scales: tuple[tuple[Filter, float], ...] = ()
    ema: float | None = None
    eval_params: EvalParams | None = None


class UpdateState(NamedTuple):
    """What the update rule remembers from step to step. Checkpoints hold its leaves, in this order.

    Attributes:
        optimizer: The state of the Optax transformation.
        loss_scale: The loss scale of float16.
        ema: The moving average of the parameters, or of the evaluation weights if the optimizer has such.
        eval_params: The evaluation weights after the last step, unless `ema` takes their place.
    """

    optimizer: optax.OptState
    loss_scale: LossScale | None = None
    ema: MovingAverage | None = None
    eval_params: list[jax.Array] | None = None

    @property
    def published(self) -> list[jax.Array] | None:
        """The parameters that the user's model gets in place of those that train, or None if it gets those."""
        return self.eval_params if self.ema is None else self.ema.params


class TrainState(NamedTuple):
    """All that a training step reads and replaces.

    Attributes:
        weights: The model's arrays.
        update_leaves: The leaves of the `UpdateState`. They are kept flat because every call of the compiled step
            flattens its arguments, which is slow for a nested state. `Update.unflatten` names them again.
        step: The number of steps taken.
        is_healthy: False from the first step that was not finite on. Steps already in flight then change nothing.
    """

    weights: Weights
    update_leaves: list[Leaf]
    step: Leaf
    is_healthy: Leaf


class _Learned(NamedTuple):
    """The part of the state that only a finite step may change."""

    params: list[jax.Array]
    update_leaves: list[jax.Array]
    variables: dict[int, jax.Array]
    rounding: jax.Array | None


@dataclass(frozen=True)
class Update:
    """The update rule for one model and objective, as a pair of pure functions: `init` and `step`.

    Attributes:
        objective: What is minimised.
        model: The model, in training mode.
        optimizer: Turns gradients into new parameters.
        batch_size: The rows of one microbatch.
        is_decayed: For each trained parameter, whether a named optimizer's weight decay applies to it.
        accumulate: The number of microbatches whose gradients make one step.
        lr_scales: A factor of the learning rate for each trained parameter, or None if there are no factors.
        ema: The decay of the moving average of the parameters, or None for no average.
        eval_params: The user's function that gives the evaluation weights, if there is one.
        scale_loss: Whether to use a dynamic loss scale, as float16 needs.
        track_grad_norm: Whether to report the gradients' norm, as the term `GRAD_NORM`. The objective must reserve it.
    """

    objective: Objective = field(compare=False)
    model: PureModel = field(compare=False)
    optimizer: Optimizer
    batch_size: int
    is_decayed: tuple[bool, ...]
    accumulate: int = 1
    lr_scales: tuple[float, ...] | None = None
    ema: float | None = None
    eval_params: EvalParams | None = None
    scale_loss: bool = False
    track_grad_norm: bool = False

    @property
    def runs_users_code(self) -> bool:
        """Whether the optimizer, or the function that gives the evaluation weights, is the user's own."""
        return not self.optimizer.is_builtin or self.eval_params is not None

    def cache_key(self) -> Hashable:
        """Return a key that is equal only for rules that compute the same from the same model and objective."""
        if self.runs_users_code:
            return object()  # It may read a closure that has changed, so it is traced every time.
        return tuple(getattr(self, option.name) for option in fields(self) if option.compare)

    def init(self, params: list[Leaf], hyper: Leaf) -> UpdateState:
        """Return the rule's state before the first step. `hyper` is that step's packed hyperparameters."""
        loss_scale = LossScale.init() if self.scale_loss else None
        ema = None if self.ema is None else MovingAverage.init(params)
        named_params = self.model.named_params(params)
        state = UpdateState(self.optimizer.init(named_params, hyper), loss_scale, ema)
        if ema is None and self._has_eval_params(state.optimizer, named_params):
            return state._replace(eval_params=params)
        return state

    def step(
        self, state: TrainState, seed: jax.Array, batch: Microbatches, hyper: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Train on one batch, and return the new state and the step's record.

        The record's "sums" are the batch's packed sums. Under accumulation they have a row for each microbatch, and
        "loss" is the loss of the whole step. Under a loss scale, "skipped" says whether the gradients overflowed.
        With parameters of 16 bits, "rounding" is what `measure_rounding` returned.
        """
        loss_scale = self.unflatten(state.update_leaves).loss_scale
        gradients = self._gradients(state.weights, batch, StepKeys(seed, state.step), loss_scale)
        check = check_finite(gradients.loss, gradients.grads, loss_scale, check_grads=self._checks_grads)
        if self.track_grad_norm:
            norm = jnp.where(check.overflowed, 0, global_norm(gradients.grads))
            gradients.sums["terms"][GRAD_NORM] = norm * gradients.sums["weight"]

        is_healthy = state.is_healthy & check.passed
        is_applied = is_healthy if loss_scale is None else is_healthy & ~check.overflowed
        old_variables = {index: state.weights.variables[index] for index in gradients.changed}
        learned = apply_if(
            is_applied,
            lambda old: self._learn(old, gradients, hyper),
            _Learned(state.weights.params, state.update_leaves, old_variables, no_rounding(state.weights.params)),
        )

        leaves = learned.update_leaves
        if loss_scale is not None:  # It must shrink after the very steps that are skipped.
            adjusted = loss_scale.update(check.overflowed)
            adjusted = jax.tree.map(lambda new, old: jnp.where(is_healthy, new, old), adjusted, loss_scale)
            leaves = jax.tree.leaves(self.unflatten(leaves)._replace(loss_scale=adjusted))
        weights = Weights(learned.params, with_changes(state.weights.variables, learned.variables))
        record = self._record(gradients, check)
        if loss_scale is not None:
            record["skipped"] = check.overflowed
        if learned.rounding is not None:
            record["rounding"] = learned.rounding
        return TrainState(weights, leaves, state.step + is_healthy, is_healthy), record

    @functools.cached_property
    def traced_init(self) -> tuple[core.ClosedJaxpr, UpdateState]:
        """The jaxpr of `init`, and the shapes of the state that it returns."""
        trace = jax.make_jaxpr(self.init, return_shape=True)
        return trace(self.model.blueprint.weights.params, hyperparameters.vector_spec())

    @property
    def leaf_count(self) -> int:
        """The number of arrays in the state."""
        _, shapes = self.traced_init
        return len(jax.tree.leaves(shapes))

    def unflatten(self, leaves: list[Leaf]) -> UpdateState:
        """Return the named state that has these leaves."""
        _, shapes = self.traced_init
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    @functools.cached_property
    def rate_use(self) -> traits.RateUse:
        """How the optimizer uses the learning rate. Only a user's function of the rate needs to be traced for it."""
        if self.optimizer.form != "function":
            return traits.RateUse()
        return traits.rate_use(self.optimizer.at_rate, self._param_specs)

    @functools.cached_property
    def has_eval_params(self) -> bool:
        """Whether other weights are evaluated than those that train, even without a moving average."""
        _, shapes = self.traced_init
        return self._has_eval_params(shapes.optimizer, self._param_specs)

    @functools.cached_property
    def copies_of_params(self) -> dict[int, int]:
        """For each leaf of the state that starts as a copy of a parameter, the index of that parameter."""
        jaxpr, _ = self.traced_init
        return traits.copies_of_params(jaxpr, len(self.model.blueprint.weights.params))

    @property
    def _param_specs(self) -> PyTree:
        return self.model.named_params(self.model.blueprint.weights.params)

    def _has_eval_params(self, state: optax.OptState, params: PyTree) -> bool:
        return self.eval_params is not None or has_known_eval_params(state, params)

    @functools.cached_property
    def _needs_conjugate(self) -> bool:
        """Whether there are complex parameters, whose gradients the optimizer does not conjugate itself."""
        if not any(jnp.iscomplexobj(param) for param in self.model.blueprint.weights.params):
            return False
        return self.optimizer.is_builtin or not traits.takes_the_conjugate(self.optimizer.at_rate, self._param_specs)

    @property
    def _checks_grads(self) -> bool:
        # Looking at every gradient would slow a small model by an eighth, so only a norm that is needed anyway is
        # checked. An optimizer of the user's own may be built to cope with gradients that are not finite.
        return self.optimizer.is_builtin and bool(self.optimizer.grad_clip or self.track_grad_norm)

    def _gradients(
        self, weights: Weights, batch: Microbatches, keys: StepKeys, loss_scale: LossScale | None
    ) -> Gradients:
        devices = self.model.devices
        factor = None if loss_scale is None else loss_scale.factor
        if self.accumulate == 1:
            assert isinstance(batch, Rows)
            rows = self.objective.prepare(self.model, weights, devices.split_rows(batch), keys)
            gradients = batch_gradients(self.objective, self.model, weights, rows, keys, loss_scale=factor)
        else:
            stacks = devices.split_rows(stack_microbatches(batch, self.batch_size), axis=1)
            gradients = accumulated_gradients(self.objective, self.model, weights, stacks, keys, loss_scale=factor)
        grads = gradients.grads if loss_scale is None else loss_scale.unscale(gradients.grads)
        return gradients._replace(grads=conjugated(grads) if self._needs_conjugate else grads)

    def _learn(self, old: _Learned, gradients: Gradients, hyper: jax.Array) -> _Learned:
        """Apply the optimizer, update the moving average, and take over the variables that the model changed."""
        state = self.unflatten(old.update_leaves)
        named_params = self.model.named_params(old.params)
        updates, optimizer_state = self.optimizer.updates(
            named_params,
            self._with_current_rate(state.optimizer, named_params, hyper),
            gradients.grads,
            hyper,
            loss=gradients.loss,
            loss_fn=gradients.loss_fn,
            is_decayed=self.is_decayed,
            lr_scales=self.lr_scales,
        )
        named_params = optax.apply_updates(named_params, updates)
        state = self._with_published(state._replace(optimizer=optimizer_state), named_params)
        pairs = zip(jax.tree.leaves(state), old.update_leaves, strict=True)
        leaves = [same_type("A part of the optimizer's state", new, before) for new, before in pairs]
        rounding = measure_rounding(old.params, jax.tree.leaves(updates))
        return _Learned(jax.tree.leaves(named_params), leaves, gradients.changed, rounding)

    def _with_current_rate(self, state: optax.OptState, params: PyTree, hyper: jax.Array) -> optax.OptState:
        """Return the optimizer's state with this step's learning rate, wherever `init` has stored the first one."""
        if not self.rate_use.stored_at:
            return state
        leaves, structure = jax.tree.flatten(state)
        fresh = jax.tree.leaves(self.optimizer.init(params, hyper))  # The compiler drops the rest of it.
        for index in self.rate_use.stored_at:
            leaves[index] = fresh[index]
        return jax.tree.unflatten(structure, leaves)

    def _with_published(self, state: UpdateState, params: PyTree) -> UpdateState:
        """Return the state with its evaluation weights, or its moving average, brought up to these parameters."""
        if self.has_eval_params:
            params = eval_params_of(state.optimizer, params, self.eval_params)
        if state.ema is not None and self.ema is not None:
            return state._replace(ema=state.ema.update(jax.tree.leaves(params), self.ema))
        return state._replace(eval_params=jax.tree.leaves(params)) if self.has_eval_params else state

    def _record(self, gradients: Gradients, check: FiniteCheck) -> dict[str, jax.Array]:
        # The host watches only the loss, so a step that failed for its gradients alone reports a loss of NaN.
        with tolerating_nan():
            nan_if_failed = jnp.where(check.passed | ~jnp.isfinite(gradients.loss), 0, jnp.nan)
        sums = gradients.sums
        if self.accumulate == 1:
            return {"sums": pack({**sums, "loss": sums["loss"] + nan_if_failed})}
        return {"sums": jax.vmap(pack)(sums), "loss": gradients.loss + nan_if_failed}
