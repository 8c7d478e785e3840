"""The interface that the training step needs of a loss, and the wrapper that gives it to a user's function."""

import inspect
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fitkit.base.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.trees import PyTree
from fitkit.data.labels import Classes
from fitkit.errors import ShapeError
from fitkit.losses.results import RowLosses, Weighted, read_result, weighted_row_means
from fitkit.losses.rowwise import RowFunction, call_aligned, name_of
from fitkit.losses.sums import as_float, count_of, per_row
from fitkit.tracing.strictness import as_the_user_chose

LossKind = Literal["multiclass", "binary", "regression", "custom"]


class Loss:
    """The base class of all losses.

    A subclass keeps each argument of its constructor in an attribute of the same name. `name` is built from those
    attributes, in the order in which they were set, and is stored in checkpoints. Pickled estimators hold the
    attributes themselves. So they must be neither renamed nor reordered.

    Attributes:
        plain_name: The name without settings, which users can pass as `loss=`.
        kind: What the loss takes the outputs to be. It is "custom" for a user's function.
        ignore_index: The label of the positions that do not count, if there is one.
        accepts_probabilities: Whether the model may end in a softmax or a sigmoid, as under Keras's names for the
            cross-entropies. The step then turns its outputs back into logits.
    """

    plain_name: str
    kind: LossKind
    ignore_index: int | None = None
    accepts_probabilities: bool = False

    @property
    def name(self) -> str:
        """The plain name, followed by the settings that differ from their defaults."""
        parameters = inspect.signature(type(self)).parameters
        changed = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if name in parameters and value != parameters[name].default
        ]
        if not changed:
            return self.plain_name
        return f"{self.plain_name}({', '.join(changed)})"

    def __repr__(self) -> str:
        return self.name

    def __call__(self, outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
        """Return the loss of each row, or of each of its positions, for use in an objective or a loss of your own.

        With `class_weight` each value is multiplied by its class's weight, and an ignored position gives 0. For the
        mean that `loss=` takes of those, use `weighted`.

        Args:
            outputs: The model's outputs, such as logits.
            targets: The targets. Classes are numbers here.
        """
        losses, weights = self._checked_position_losses(outputs, targets)
        return losses if weights is None else jnp.where(weights > 0, losses * weights, 0)

    def weighted(self, outputs: ArrayLike, targets: ArrayLike) -> Weighted:
        """Return each position's loss and weight. An objective that returns this has the loss that `loss=` would.

        Args:
            outputs: The model's outputs, such as logits.
            targets: The targets. Classes are numbers here.
        """
        losses, weights = self._checked_position_losses(outputs, targets)
        return Weighted(losses, jnp.ones_like(losses) if weights is None else weights)

    def _checked_position_losses(self, outputs: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array | None]:
        self.check_shapes("targets", jnp.shape(outputs), jnp.shape(targets))
        return self._position_losses(as_float(outputs), jnp.asarray(targets), None)

    @property
    def classifies(self) -> bool:
        """Whether the loss reads the outputs as the logits of classes."""
        return self.kind in ("multiclass", "binary")

    def task(self, output_shape: Shape) -> Task:
        """Return how outputs of this shape are to be read. A user's function leaves them as they are: "regression"."""
        if self.kind == "binary":
            return yes_or_no_task(output_shape)
        if self.kind == "multiclass":
            return "multiclass"
        return "regression"

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        """Raise `ShapeError` unless the loss can compare these shapes. `what` names the targets in the message."""
        if not same_but_for_trailing_ones(outputs, targets):
            raise ShapeError(
                f'The model returns {outputs} but the {what} are {targets}. "{self.name}" needs equal shapes. Change '
                'the model\'s last layer; or, if these are class labels, use loss="cross_entropy".'
            )

    def row_losses(self, outputs: PyTree, targets: PyTree, classes: Classes | None) -> RowLosses:
        """Return each row's weighted mean over its positions. `classes` has the labels, if the targets were text."""
        losses, weights = self._position_losses(as_float(outputs), targets, classes)
        if weights is None:
            return RowLosses(per_row(self.name, losses, len(outputs)))
        return weighted_row_means(losses, weights)

    def _position_losses(
        self, outputs: jax.Array, targets: jax.Array, classes: Classes | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Return the loss at each position (a row, token or pixel), and the positions' weights or None if equal."""
        raise NotImplementedError


class FromFunction(Loss):
    """A user's function of `(outputs, targets)` that returns the losses, or a pair of them and a dict of terms."""

    kind = "custom"

    def __init__(self, function: RowFunction) -> None:
        self._function = function  # Not under the argument's name, which would put its repr into `name`.
        self.plain_name = name_of(function)

    @property
    def function(self) -> RowFunction:
        """The user's function."""
        return self._function

    def values(self, outputs: PyTree, targets: PyTree) -> jax.Array:
        """Return the loss of each row, or the one number that the function gives for the batch."""
        return self.row_losses(outputs, targets, None).losses

    def row_losses(self, outputs: PyTree, targets: PyTree, classes: Classes | None) -> RowLosses:
        return read_result(f"The loss {self.name}", self.result(outputs, targets), count_of(outputs))

    def result(self, outputs: PyTree, targets: PyTree) -> PyTree:
        """Return what the function gives for a batch."""
        with as_the_user_chose():
            return call_aligned(self._function, outputs, targets)
