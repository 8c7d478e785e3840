"""The state that training carries on the device, and its way from and back to the module."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Weights, spec_of
from fitkit.errors import CheckpointError, warn
from fitkit.feeds.base import Block
from fitkit.loop.nan_replay import first_fault
from fitkit.losses.sums import as_float
from fitkit.parallel.arrays import copied, is_finite, map_parts, put
from fitkit.parallel.consistency import SAME_SCRIPT, require_same_weights
from fitkit.parallel.sharding import placed, state_specs, warn_if_left_whole
from fitkit.runtime.executor import Call, FusedStep
from fitkit.runtime.preflight import COUNTER, Split
from fitkit.runtime.programs import compile_program, is_eager, trace
from fitkit.step.optimizers import SETTINGS
from fitkit.step.update import Average, Carry, State, training_step
from fitkit.tracing.fingerprint import Fingerprint
from fitkit.tracing.jaxpr import constant_results
from fitkit.tracing.precision import LossScale


@dataclass
class OptimizerState:
    """Outlives a fit. It starts anew when `layout`, the paths and shapes of the trained parameters, changes.

    With `ema` the module has the averaged parameters, and the leaves end with the raw ones.
    """

    layout: Any = None
    leaves: list[Any] | None = field(default=None, repr=False)


def _like(array: Any, other: Any) -> Any:
    return array if array.dtype == other.dtype else map_parts(lambda part: part.astype(other.dtype), array)


class Learner:
    """Trains a copy of the module's arrays between `load` and `store`; otherwise the module has the only one."""

    def __init__(self, split: Split, optimizer_state: OptimizerState, seed: int) -> None:
        self.split, self._optimizer_state, self._seed = split, optimizer_state, np.uint32(seed)
        self._recipe, self._adapter = split.recipe, split.recipe.adapter
        self._carry: Carry | None = None
        self._devices, self.is_ruined = split.recipe.devices, False
        self._inspect()
        warn_if_left_whole(self._devices, self._blueprint, self.probe.weights)
        if not self._devices.team.is_alone:
            update = {"trace": self.update_digest(), "trained": self._blueprint.param_paths, "rates": self.rate_scales}
            self._devices.team.require_same("what the optimizer does", update, SAME_SCRIPT, ValueError)
        if not self._blueprint.weights.params:
            warn("The module has no nnx.Param, so training cannot change it. Wrap its weights in nnx.Param.")

    def _inspect(self) -> None:
        self.probe = self.split.probe(train=True)
        self._blueprint = blueprint = self.probe.forward.blueprint
        self._setting = jax.ShapeDtypeStruct((len(SETTINGS),), jax.dtypes.canonicalize_dtype(float))
        params, recipe = blueprint.weights.params, self._recipe
        scales = self._adapter.lr_scale_of_each(recipe.lr_scales)
        if recipe.body:
            head, factor = self._adapter.matching("head", recipe.body[0]), recipe.body[1]
            scales = {path: scales.get(path, 1.0) * (1 if path in head else factor) for path in blueprint.param_paths}
        self.rate_scales = tuple(scales.get(path, 1.0) for path in blueprint.param_paths) if scales else None

        def init(params: list[Any], settings: Any) -> State:
            scale = LossScale.first() if recipe.precision == "float16" else None
            average = None if recipe.ema is None else Average([*map(as_float, params)], jnp.zeros((), jnp.int32))
            return State(recipe.optimizer.init(blueprint.named_params(params), settings), scale, average)

        traced, state = jax.make_jaxpr(init, return_shape=True)(params, self._setting)
        self._init, self._init_trace = init, traced
        self._state_tree: Any = jax.tree.structure(state)
        self._state_shapes = [*map(spec_of, jax.tree.leaves(state))]
        self._kept_shapes = self._state_shapes + ([] if recipe.ema is None else params)
        self._layout = (blueprint.param_structure, tuple(params), tuple(self._state_shapes))
        if state.average:  # By their paths, the averages are known to lie as the parameters do.
            state = state._replace(average=state.average._replace(params=blueprint.named_params(state.average.params)))
        self._state_specs = state_specs(self._devices, state, blueprint.named_params(self.probe.weights.params))

    def compile(self) -> None:
        """Start compiling, or find the programs that were compiled before."""
        carry = Carry(self.probe.weights, self._state_specs, COUNTER, jax.ShapeDtypeStruct((), bool))
        recipe, batch_size = self._recipe, self.split.source.batch_size
        # A user's own optimizer may read a closure that has changed, so it is traced every time.
        clips = bool(recipe.optimizer.grad_clip)
        key = (self.rate_scales, recipe.ema, batch_size, clips) if recipe.optimizer.form == "named" else object()
        record_bytes = 4 * recipe.accumulate * sum(leaf.size for leaf in jax.tree.leaves(self.probe.sums))
        step = training_step(self.probe.forward, self._state_tree, batch_size, self.rate_scales)
        self.step = FusedStep(step, key, self.split, self.probe, (carry, COUNTER, self._setting), record_bytes)

    def update_digest(self) -> str | None:
        """Tells a user's optimizer from the same one with other arguments."""
        optimizer = self._recipe.optimizer
        if optimizer.form == "named":
            return None

        def update(leaves: Any, state: Any, settings: Any) -> Any:
            params, state = self._blueprint.named_params(leaves), self._state_tree.unflatten(state).optimizer
            return optimizer.update(params, state, params, settings, jnp.zeros(()), lambda _: jnp.zeros(()))

        specs = (self._blueprint.weights.params, self._state_shapes, self._setting)
        return Fingerprint(jax.make_jaxpr(update)(*specs)).digest()

    def scratch_copy(self) -> "Learner":
        """Return a learner whose steps leave this one's optimizer state alone."""
        state = OptimizerState(self._optimizer_state.layout, copied(self._optimizer_state.leaves))
        return Learner(self.split, state, int(self._seed))

    def get_optimizer_state(self) -> list[Any] | None:
        return self._optimizer_state.leaves if self._optimizer_state.layout == self._layout else None

    def set_optimizer_state(self, leaves: list[Any] | None) -> None:
        if leaves is not None and [*map(spec_of, leaves)] != self._kept_shapes:
            raise CheckpointError(
                "The checkpoint's optimizer state has other arrays than this optimizer. Use the optimizer and the "
                "version of Optax that wrote it, or take only the weights, with model.load(directory)."
            )
        self._optimizer_state.layout, self._optimizer_state.leaves = self._layout, leaves

    def load(self, step: int, settings: np.ndarray) -> None:
        """Read the module, with any edits."""
        blueprint, weights = self._adapter.split(self._recipe.trainable)
        if blueprint != self._blueprint:
            self._inspect()
            self.compile()
        require_same_weights(self._devices.team, self._adapter.named_weights)
        weights, count = placed(weights, self.probe.weights, copy=True), len(self._state_specs)
        if (leaves := self.get_optimizer_state()) is None:
            state = placed(self._first_state(weights.params, settings), self._state_specs, copy=True)
        else:
            state = placed(leaves[:count], self._state_specs)
            if self._recipe.ema is not None:
                state, weights = self._with_raw_params(
                    state, placed(leaves[count:], self.probe.weights.params), weights
                )
        self._was_finite = [is_finite(array) for array in jax.tree.leaves(weights)]
        self._carry = Carry(weights, state, np.uint32(step), np.True_)

    def _first_state(self, params: list[Any], settings: np.ndarray) -> list[Any]:
        if is_eager():
            return jax.tree.leaves(self._init(params, settings))
        if filled := constant_results(self._init_trace):  # Most optimizers start from constants, which need no compile.
            return filled
        specs, results = (self.probe.weights.params, self._setting), self._state_tree.unflatten(self._state_specs)
        program = compile_program(trace(self._init, specs, self._devices, results))
        with self._devices.team.collectively("the optimizer's first state"):
            return jax.tree.leaves(program(params, settings))

    def _with_raw_params(self, leaves: list[Any], raw: list[Any], weights: Weights) -> tuple[list[Any], Weights]:
        """A value that was edited in the module replaces both the raw one and the average."""
        state = self._state_tree.unflatten(leaves)

        def unless_edited(old: list[Any]) -> list[Any]:
            def choose(now: np.ndarray, average: np.ndarray, old: np.ndarray) -> np.ndarray:
                return np.where(now == average.astype(now.dtype), old, now)

            return [
                map_parts(choose, *arrays) for arrays in zip(weights.params, state.average.params, old, strict=True)
            ]

        params, averages = unless_edited(raw), unless_edited(state.average.params)
        state = state._replace(average=state.average._replace(params=averages))
        return jax.tree.leaves(state), Weights(params, weights.variables)

    def advance(self, block: Block, settings: np.ndarray) -> Call:
        self._carry, call = self.step.dispatch(self._carry, self._seed, block, settings)
        return call

    @property
    def is_loaded(self) -> bool:
        return self._carry is not None

    def find_fault(self, batch: Any, step: int) -> tuple[str | None, str]:
        """Replay a step that failed: from the carry, which has not moved since, or else from the module's weights."""
        assert self._carry is not None
        weights = self._adapter.split(self._recipe.trainable)[1] if self.is_ruined else self._carry.weights
        weights = jax.tree.map(lambda array: put(array, None), weights)
        about = (self.split.source.batch_size, self._seed, np.uint32(step - 1))
        return first_fault(self.probe.forward, weights, batch, *about, self._carry.weights.params)

    def step_if_sound(self) -> int | None:
        """The number of steps that the weights have had; None if an update or a device failure ruined them."""
        assert self._carry is not None
        arrays, self.is_ruined = zip(jax.tree.leaves(self._carry.weights), self._was_finite, strict=True), False
        try:
            step = int(self._carry.step)
            is_ruined = any(not is_finite(now) and was_finite for now, was_finite in arrays)
        except (RuntimeError, ValueError):  # The device failed, which the pipeline has reported.
            return None
        self.is_ruined = self._devices.team.any_still_there("the weights after some steps", is_ruined)
        return None if self.is_ruined else step

    def store(self, *, is_sound: bool) -> None:
        """Write the module, or else leave it as it was at `load`."""
        carry, self._carry, self._optimizer_state.leaves = self._carry, None, None
        if carry is None or not is_sound:
            return
        weights, average = carry.weights, self._state_tree.unflatten(carry.state).average
        shown = weights.params if average is None else [*map(_like, average.params, weights.params)]
        self._adapter.write_back(
            self._blueprint, jax.tree.map(self._devices.to_user_mesh, weights._replace(params=shown))
        )
        self._optimizer_state.layout = self._layout
        self._optimizer_state.leaves = carry.state + (weights.params if average else [])
