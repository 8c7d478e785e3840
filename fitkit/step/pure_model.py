"""The user's model as a pure function of its weights, its inputs and a step's random keys."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from fitkit.adapters.base import Blueprint, Path, StreamKeys, Weights, changed_among, spec_of, with_changes
from fitkit.base.trees import PyTree
from fitkit.data.batch import describe
from fitkit.losses.sums import count_of
from fitkit.parallel.devices import Devices
from fitkit.tracing.eager import is_eager
from fitkit.tracing.precision import with_products_in
from fitkit.tracing.strictness import as_the_user_chose

# The model's own random streams count up from 0, so these two count down from the top.
_AUGMENT_STREAM = 2**31 - 1
_MICROBATCH_STREAM = 2**31 - 2


class StepKeys(NamedTuple):
    """All that a step's random keys depend on. No key is carried between steps, so a resumed fit draws the same ones.

    Attributes:
        seed: The trainer's seed. Evaluation uses 0.
        step: The number of the training step, or in evaluation that of the batch.
        microbatch: The number of the microbatch within the step, under accumulation.
    """

    seed: ArrayLike = np.uint32(0)
    step: ArrayLike = np.uint32(0)
    microbatch: ArrayLike | None = None

    def for_microbatch(self, number: ArrayLike) -> "StepKeys":
        """Return the keys of one of this step's microbatches."""
        return self._replace(microbatch=number)

    def streams(self) -> StreamKeys:
        """Return a function from the number of a random stream to its key. A model with no stream traces nothing."""

        @functools.cache
        def step_key() -> jax.Array:
            key = jax.random.fold_in(jax.random.key(self.seed), self.step)
            if self.microbatch is None:
                return key
            return jax.random.fold_in(jax.random.fold_in(key, _MICROBATCH_STREAM), self.microbatch)

        return lambda stream: jax.random.fold_in(step_key(), stream)

    def for_augmentation(self) -> jax.Array:
        """Return the key of the augmentations."""
        return self.streams()(_AUGMENT_STREAM)


@dataclass
class LastRow:
    """The shape and dtype of each array in a row of the inputs that a model last took. None if it has taken none."""

    specs: PyTree = None

    def note(self, batch: PyTree) -> None:
        """Remember the rows of a batch that the model has taken."""
        self.specs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), batch)


@dataclass
class LostAssignments:
    """What a call may have assigned to, though only training keeps assignments, and only those to variables.

    Attributes:
        indices: The index of each such array in `Blueprint.names`. In evaluation, parameters are left out.
        added_params: The names of the parameters that a call in training mode made.
        x: The shapes of the call's inputs.
    """

    indices: set[int] = field(default_factory=set)
    added_params: list[str] = field(default_factory=list)
    x: PyTree = None


@dataclass(frozen=True, eq=False)
class PureModel:
    """Calls a model on given weights, inside a JAX trace, without touching the user's own object.

    Attributes:
        blueprint: The model without its arrays.
        devices: The devices that it runs on.
        precision: The type of its matrix products and convolutions.
        train: Whether it runs in training mode. Only then can a call change its variables.
        split_name: The name of the data, for error messages.
        row_count: The number of rows in the data, if it is known, for error messages.
        method: The name of the method to call, or None for `__call__`.
        measures_statistics: Whether each BatchNorm takes on the statistics of the batch alone, for recalibration.
        weight_specs: The shapes and shardings of the stored weights. Those split by fsdp are gathered for use.
        momenta: The momentum of each BatchNorm. Calls in training mode fill it in.
        layers_with_modes: The kind of each Dropout and BatchNorm. Calls in training mode fill it in if `lost` is given.
        last_row: Where calls note the inputs that the model has taken.
        lost: If it is given, calls fill it in. That takes a walk over the model, so only the checks ask for it.
    """

    blueprint: Blueprint
    devices: Devices
    precision: str = "float32"
    train: bool = False
    split_name: str = ""
    row_count: int | None = None
    method: str | None = None
    measures_statistics: bool = False
    weight_specs: Weights | None = None
    momenta: dict[Path, float] = field(default_factory=dict)
    layers_with_modes: dict[Path, str] = field(default_factory=dict)
    last_row: LastRow | None = None
    lost: LostAssignments | None = None

    def __call__(self, weights: Weights, x: PyTree, keys: StepKeys) -> tuple[PyTree, list[jax.Array]]:
        """Return the outputs, and the variables as the call left them. Unchanged ones are the same objects."""

        def outputs_and_changes() -> tuple[PyTree, dict[int, jax.Array]]:
            used = self._gathered(weights)
            outputs, variables = self._call(used, x, keys)
            return outputs, changed_among(variables, used.variables)

        if is_eager():
            outputs, changed = outputs_and_changes()
        else:
            outputs, changed = with_products_in(self.precision, outputs_and_changes)
        return outputs, with_changes(weights.variables, changed)

    def named_params(self, params: list[jax.Array]) -> PyTree:
        """Return the flat parameters as a tree by their paths, which is how optimizers see them."""
        return self.blueprint.named_params(params)

    def _gathered(self, weights: Weights) -> Weights:
        if self.weight_specs is None:
            return weights
        return jax.tree.map(self.devices.gathered, weights, self.weight_specs)

    def _call(self, weights: Weights, x: PyTree, keys: StepKeys) -> tuple[PyTree, list[jax.Array]]:
        copy = self.blueprint.build(weights, self.train, keys.streams())
        if self.measures_statistics:
            copy.measure_batch_statistics()
        try:
            with as_the_user_chose():
                outputs = copy.call(x, self.method)
        except Exception as error:
            clearer = copy.explain(error, describe(self.split_name, "inputs"), x, self.row_count or count_of(x))
            if clearer is None:
                raise
            raise clearer from error
        if self.last_row is not None and self.method is None:
            self.last_row.note(x)
        if self.lost is not None and (self.train or weights.variables):
            param_count = len(weights.params)
            self.lost.indices = {index for index in copy.assigned() if (index < param_count) == self.train}
            self.lost.added_params = copy.added_params() if self.train else []
            self.lost.x = jax.tree.map(spec_of, x)
        if not self.train:
            return outputs, weights.variables
        self.momenta.update(copy.batch_norm_momenta())
        if self.lost is not None:
            self.layers_with_modes.update(copy.layers_with_modes())
        return outputs, copy.variables()
