"""What a fit does on request, for the built-in callbacks that need more than the module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fitkit.errors import warn
from fitkit.inference.batch_norm import Recalibrator, warn_if_too_short
from fitkit.parallel.arrays import copied
from fitkit.runtime.learner import Learner
from fitkit.runtime.preflight import BoundSplit


class Services:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._parts = learner, learner.split.parts
        self.after_restoring: Callable[[], None] = lambda: None  # Early stopping calls it.

    def require_rate(self, purpose: str) -> None:
        self._parts.update.optimizer.require_rate(purpose)

    def weights(self) -> list[Any]:
        return self._parts.adapter.arrays()

    def set_weights(self, weights: list[Any]) -> None:
        self._parts.adapter.set_arrays(weights)

    def learned_state(self) -> Any:
        return self.weights(), copied(self._learner.get_optimizer_state())

    def set_learned_state(self, state: Any) -> None:
        self.set_weights(state[0])
        self._learner.set_optimizer_state(copied(state[1]))

    def recalibrator(self) -> Callable[[int], None]:
        if not self._learner.preflight.model.momenta:
            warn("RecalibrateBatchNorm finds no Flax BatchNorm in this model, so it does nothing.")
        if not self._learner.preflight.momenta:
            return lambda batches: None
        plain = self._parts.with_objective(replace(self._parts.objective, augment=()))
        return Recalibrator(BoundSplit(plain, self._learner.split.source.again()))

    def check_length(self, epochs: int, callbacks: Sequence[Any]) -> None:
        batches = self._learner.split.source.batches
        if batches and not any(callback._recalibrates for callback in callbacks):
            warn_if_too_short(self._parts.adapter, self._learner.preflight.momenta, epochs * batches)
