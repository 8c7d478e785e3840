"""What a fit does on request, for the loop and for the built-in callbacks that need more than the module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from fitkit.engine.adapter import copied
from fitkit.engine.learner import Learner
from fitkit.engine.split import Split
from fitkit.engine.statistics import Recalibrator, warn_if_too_short
from fitkit.engine.training_pass import Divergence
from fitkit.errors import warn


class Services:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._recipe = learner, learner.split.recipe

    def require_rate(self, purpose: str) -> None:
        self._recipe.optimizer.require_rate(purpose)

    def learned_state(self) -> Any:
        weights = jax.tree.leaves(nnx.state(self._recipe.module, nnx.Not(nnx.RngState)))
        return weights, copied(self._learner.get_optimizer_state())

    def set_learned_state(self, state: Any) -> None:
        layout = jax.tree.structure(nnx.state(self._recipe.module, nnx.Not(nnx.RngState)))
        nnx.update(self._recipe.module, jax.tree.unflatten(layout, state[0]))
        self._learner.set_optimizer_state(copied(state[1]))

    def recalibrator(self) -> Callable[[int], None]:
        if not self._learner.probe.forward.momenta:
            warn("RecalibrateBatchNorm finds no Flax BatchNorm in this model, so it does nothing.")
        if not self._learner.probe.momenta:
            return lambda batches: None
        plain = replace(self._recipe, accumulate=1, augment=(), grad_norm=False)
        return Recalibrator(Split(self._learner.split.source.again(plain)))

    def check_length(self, epochs: int, callbacks: Sequence[Any]) -> None:
        batches = self._learner.split.source.batches
        if batches and not any(getattr(callback, "_recalibrates", False) for callback in callbacks):
            warn_if_too_short(self._recipe.module, self._learner.probe.momenta, epochs * batches)

    def diagnose(self, divergence: Divergence) -> None:
        error, call, index = divergence
        try:
            error.layer, finding = self._learner.find_fault(call.block.batch(index))
        except Exception as failure:  # The divergence is what the user must hear of.
            finding = f"A replay of the step failed ({type(failure).__name__})."
        message = (
            str(error).replace("The loss is nan", "The gradient is not finite") if "gradient" in finding else error
        )
        error.args = (f"{message} {finding}",)
