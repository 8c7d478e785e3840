"""The training step, and the state that it carries on the device."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.engine.adapter import Blueprint, Weights, copied, same_type, spec_of, take_apart, write_back
from fitkit.engine.feeds import Block
from fitkit.engine.fingerprint import Fingerprint
from fitkit.engine.forward import Forward, mean_loss
from fitkit.engine.fusing import Call, FusedStep, Step
from fitkit.engine.programs import compile_program, trace
from fitkit.engine.recipe import Rows
from fitkit.engine.split import COUNTER, Split
from fitkit.engine.tally import pack
from fitkit.errors import CheckpointError, warn
from fitkit.jaxprs import constant_results
from fitkit.optimizers import SETTINGS


class Carry(NamedTuple):
    weights: Weights
    optimizer_state: list[Any]
    step: Any
    healthy: Any


@dataclass
class OptimizerState:
    """Outlives a fit. It starts anew when `layout`, the paths and shapes of the parameters, changes."""

    layout: Any = None
    leaves: list[Any] | None = field(default=None, repr=False)


def _training_step(forward: Forward, state_tree: Any) -> Step:
    optimizer = forward.recipe.optimizer

    def step(carry: Carry, seed: Any, batch: Rows, settings: Any) -> tuple[Carry, Any]:
        def objective(params: Any) -> tuple[Any, Any]:
            weights = Weights(jax.tree.leaves(params), carry.weights.variables)
            outputs, variables = forward.outputs(weights, batch.x, seed, carry.step)
            scored = forward.score(outputs, batch)
            return mean_loss(scored.totals, scored.weights), (variables, scored.sums)

        params = forward.blueprint.named_params(carry.weights.params)
        (loss, (variables, sums)), grads = jax.value_and_grad(objective, has_aux=True)(params)

        def update(carry: Carry) -> Carry:
            params = forward.blueprint.named_params(carry.weights.params)
            state = state_tree.unflatten(carry.optimizer_state)
            params, state = optimizer.update(params, state, grads, settings, loss, lambda p: objective(p)[0])
            pairs = zip(jax.tree.leaves(state), carry.optimizer_state, strict=True)
            leaves = [same_type("A part of the optimizer's state", new, old) for new, old in pairs]
            return Carry(Weights(jax.tree.leaves(params), variables), leaves, carry.step + 1, carry.healthy)

        # From the first loss that is not finite on, steps already in flight change nothing.
        carry = carry._replace(healthy=carry.healthy & jnp.isfinite(loss))
        return jax.lax.cond(carry.healthy, update, lambda carry: carry, carry), pack(sums)

    return step


def _initial_state(init: jax.stages.Traced, params: list[Any], settings: np.ndarray) -> list[Any]:
    """Most optimizers start from constants, which need no compile."""
    filled = constant_results(init.jaxpr)
    return jax.tree.leaves(compile_program(init)(params, settings)) if filled is None else copied(filled)


def is_finite(array: Any) -> bool:
    return not jnp.issubdtype(spec_of(array).dtype, jnp.inexact) or bool(np.isfinite(np.asarray(array)).all())


class Learner:
    """Trains a copy of the module's arrays between `load` and `store`; otherwise the module has the only one."""

    def __init__(self, split: Split, optimizer_state: OptimizerState, seed: int) -> None:
        self.split, self._optimizer_state, self._seed = split, optimizer_state, np.uint32(seed)
        self._module = split.recipe.module
        self._carry: Carry | None = None
        self._inspect(take_apart(self._module)[0])
        if not self._blueprint.weights.params:
            warn("The module has no nnx.Param, so training cannot change it. Wrap its weights in nnx.Param.")

    def _inspect(self, blueprint: Blueprint) -> None:
        self._blueprint, self.probe = blueprint, self.split.probe(blueprint, train=True)
        self._setting = jax.ShapeDtypeStruct((len(SETTINGS),), jax.dtypes.canonicalize_dtype(float))
        params, optimizer = blueprint.weights.params, self.split.recipe.optimizer
        self._init = trace(
            lambda p, settings: optimizer.init(blueprint.named_params(p), settings), (params, self._setting)
        )
        state, self._state_tree = jax.tree.flatten(self._init.out_info)
        self._state_specs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in state]
        self._layout = (blueprint.trees[0], tuple(params), tuple(self._state_specs))

    def compile(self) -> None:
        """Start compiling, or find the programs that were compiled before."""
        carry = Carry(self._blueprint.weights, self._state_specs, COUNTER, jax.ShapeDtypeStruct((), bool))
        # A user's own optimizer may read a closure that has changed, so it is traced every time.
        key = "named" if self.split.recipe.optimizer.form == "named" else object()
        record_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(self.probe.sums))
        step = _training_step(self.probe.forward, self._state_tree)
        self.step = FusedStep(step, key, self.split, self.probe, (carry, COUNTER, self._setting), record_bytes)

    def update_digest(self) -> str | None:
        """Tells a user's optimizer from the same one with other arguments."""
        optimizer = self.split.recipe.optimizer
        if optimizer.form == "named":
            return None

        def update(leaves: Any, state: Any, settings: Any) -> Any:
            params, state = self._blueprint.named_params(leaves), jax.tree.unflatten(self._state_tree, state)
            return optimizer.update(params, state, params, settings, jnp.zeros(()), lambda _: jnp.zeros(()))

        return Fingerprint(
            jax.make_jaxpr(update)(self._blueprint.weights.params, self._state_specs, self._setting)
        ).digest()

    def get_optimizer_state(self) -> list[Any] | None:
        return self._optimizer_state.leaves if self._optimizer_state.layout == self._layout else None

    def set_optimizer_state(self, leaves: list[Any] | None) -> None:
        if leaves is not None and [*map(spec_of, leaves)] != self._state_specs:
            raise CheckpointError(
                "The checkpoint's optimizer state has other arrays than this optimizer. Use the optimizer and the "
                "version of Optax that wrote it, or take only the weights, with model.load(directory)."
            )
        self._optimizer_state.layout, self._optimizer_state.leaves = self._layout, leaves

    def load(self, step: int, settings: np.ndarray) -> None:
        """Read the module, with any edits."""
        blueprint, weights = take_apart(self._module)
        if blueprint != self._blueprint:
            self._inspect(blueprint)
            self.compile()
        state = self._optimizer_state
        if state.leaves is None or state.layout != self._layout:
            state.layout, state.leaves = self._layout, _initial_state(self._init, weights.params, settings)
        self._was_finite = [is_finite(array) for array in jax.tree.leaves(weights)]
        self._carry = Carry(copied(weights), state.leaves, np.uint32(step), np.True_)

    def advance(self, block: Block, settings: np.ndarray) -> Call:
        self._carry, call = self.step.dispatch(self._carry, self._seed, block, settings)
        return call

    @property
    def is_loaded(self) -> bool:
        return self._carry is not None

    def store(self) -> int | None:
        """Write the module and return the number of steps that its weights have had.

        If an update or a device failure ruined them, leave the module as it was at `load` and return None.
        """
        carry, self._carry = self._carry, None
        assert carry is not None
        self._optimizer_state.leaves = None
        arrays = zip(jax.tree.leaves(carry.weights), self._was_finite, strict=True)
        try:
            step = int(carry.step)
            if any(not is_finite(array) and was_finite for array, was_finite in arrays):
                return None
        except (RuntimeError, ValueError):  # The device failed, which the pipeline has reported.
            return None
        write_back(self._module, self._blueprint, carry.weights)
        self._optimizer_state.leaves = carry.optimizer_state
        return step
