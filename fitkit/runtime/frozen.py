"""Keeping frozen parameters out of the state that a step replaces, so that training needs no copy of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self, TypeAlias

import jax

from fitkit.adapters.base import Leaf, Path, Weights, with_changes
from fitkit.base.trees import PyTree
from fitkit.runtime.fused_step import Step
from fitkit.runtime.preflight import Preflight
from fitkit.step.update import TrainState

# The frozen parameters, by their index in `Weights.variables`.
FrozenArrays: TypeAlias = dict[int, Leaf]


@dataclass(frozen=True)
class FrozenParams:
    """Where a model's frozen parameters are. A step only reads them, so it can share the arrays of the user's model.

    Attributes:
        indices: Their positions in `Weights.variables`.
    """

    indices: tuple[int, ...]

    @classmethod
    def of(cls, preflight: Preflight, param_paths: Collection[Path]) -> Self:
        """Find the parameters that neither the optimizer nor the model itself changes."""
        paths = enumerate(preflight.model.blueprint.variable_paths)
        return cls(tuple(index for index, path in paths if path in param_paths and path in preflight.constant_paths))

    def take_out(self, weights: Weights) -> tuple[Weights, FrozenArrays]:
        """Return the weights with None in place of each frozen parameter, and those parameters."""
        frozen = {index: weights.variables[index] for index in self.indices}
        return put_back(weights, dict.fromkeys(frozen)), frozen

    def reading_step(self, step: Callable[..., tuple[TrainState, PyTree]]) -> Step:
        """Return `Update.step` as a step whose constants are the seed and the frozen parameters."""

        def run(
            state: TrainState, constants: tuple[jax.Array, FrozenArrays], batch: PyTree, settings: jax.Array
        ) -> tuple[TrainState, PyTree]:
            seed, frozen = constants
            state, record = step(state._replace(weights=put_back(state.weights, frozen)), seed, batch, settings)
            weights, _ = self.take_out(state.weights)
            return state._replace(weights=weights), record

        return run


def put_back(weights: Weights, frozen: FrozenArrays) -> Weights:
    """Undo `FrozenParams.take_out`."""
    return weights._replace(variables=with_changes(weights.variables, frozen)) if frozen else weights
