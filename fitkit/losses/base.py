"""The interface that the training step needs of a loss, and the wrapper that gives it to a user's function."""

import inspect
from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from fitkit.base.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.trees import PyTree
from fitkit.data.labels import Classes
from fitkit.errors import ShapeError
from fitkit.losses.rowwise import RowFunction, call_aligned, name_of
from fitkit.losses.sums import as_float, count_of, per_row
from fitkit.tracing.strictness import as_the_user_chose

LossKind = Literal["multiclass", "binary", "regression", "custom"]


class RowLosses(NamedTuple):
    """The loss of each row of a batch.

    Attributes:
        losses: Each row's mean loss, or a scalar if a user's function returned the batch's mean.
        row_weights: How much each row counts, as a result of class weights or ignored positions. None means that
            all count equally. The data's own row weights are not included.
        terms: Further values that a user's function returned for the logs, by name and for each row.
    """

    losses: jax.Array
    row_weights: jax.Array | None = None
    terms: Mapping[str, jax.Array] = {}


class Loss:
    """The base class of all losses.

    A subclass keeps each argument of its constructor in an attribute of the same name. `name` is built from those
    attributes, in the order in which they were set, and is stored in checkpoints. Pickled estimators hold the
    attributes themselves. So they must be neither renamed nor reordered.

    Attributes:
        plain_name: The name without settings, which users can pass as `loss=`.
        kind: What the loss takes the outputs to be. It is "custom" for a user's function.
        ignore_index: The label of the positions that do not count, if there is one.
    """

    plain_name: str
    kind: LossKind
    ignore_index: int | None = None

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
        position_axes = tuple(range(1, losses.ndim))
        row_weights = weights.sum(position_axes)
        totals = jnp.where(weights > 0, losses * weights, 0).sum(position_axes)
        return RowLosses(totals / jnp.where(row_weights > 0, row_weights, 1), row_weights)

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
        with as_the_user_chose():
            result = call_aligned(self._function, outputs, targets)
        num_rows = count_of(outputs)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            losses = result[0]
            terms = {str(name): per_row(f"The term {name!r}", term, num_rows) for name, term in result[1].items()}
        else:
            losses = result
            terms = {}
        return RowLosses(per_row(f"The loss {self.name}", losses, num_rows), terms=terms)
