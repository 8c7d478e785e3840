"""The named losses, and users' loss functions behind the same interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from fitkit.arguments import known_name
from fitkit.errors import ShapeError
from fitkit.rowwise import RowFunction, as_float, call_aligned, name_of, per_row
from fitkit.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task

__all__: list[str] = []


@dataclass(frozen=True)
class Loss:
    name: str
    function: RowFunction
    kind: Literal["multiclass", "binary", "regression", "custom"]

    @property
    def classifies(self) -> bool:
        return self.kind in ("multiclass", "binary")

    def task(self, output_shape: Shape) -> Task:
        """How the outputs are to be read. Those of a user's own loss are left as they are."""
        if self.kind == "binary":
            return yes_or_no_task(output_shape)
        return "multiclass" if self.kind == "multiclass" else "regression"

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        found = f"The model returns {outputs} but the {what} are {targets}."
        if self.kind == "multiclass":
            if len(outputs) < 2 or outputs[-1] < 2:
                raise ShapeError(
                    f'{found} "cross_entropy" needs an output for each class, so at least two. '
                    'For one output that means yes or no, use loss="binary_cross_entropy".'
                )
            if targets != outputs and not same_but_for_trailing_ones(outputs[:-1], targets):
                raise ShapeError(
                    f'{found} "cross_entropy" needs class labels of shape {outputs[:-1]}, or one-hot targets of '
                    "the outputs' shape. Change the model's last layer or the targets."
                )
        elif self.kind != "custom" and not same_but_for_trailing_ones(outputs, targets):
            raise ShapeError(
                f'{found} "{self.name}" needs equal shapes. Change the model\'s last layer; or, if these are '
                'class labels, use loss="cross_entropy".'
            )

    def rows(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return the loss of each row, or the batch's mean, and any extra terms to log."""
        if self.kind == "custom":
            result = call_aligned(self.function, outputs, targets)
        elif self.kind == "multiclass":
            result = self.function(as_float(outputs), targets)
        else:
            result = self.function(as_float(outputs), as_float(targets).reshape(outputs.shape))
        has_terms = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, terms = result if has_terms else (result, {})
        terms = {str(name): per_row(f"The term {name!r}", term, len(outputs)) for name, term in terms.items()}
        return per_row(f"The loss {self.name}", losses, len(outputs)), terms


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits)
    if targets.shape == logits.shape:
        return -jnp.where(targets > 0, as_float(targets) * log_probabilities, 0).sum(-1)
    # A comparison, unlike a gather, has a gradient with no scatter.
    labels = targets.reshape(*logits.shape[:-1], 1).astype(jnp.int32)
    is_label = labels == jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return -jnp.where(is_label, log_probabilities, 0).sum(-1)


def _absolute_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    # jnp.abs has the gradient 1 at 0, which would push an exact fit away.
    return (outputs - targets) * jnp.sign(outputs - targets)


_NAMED = {
    loss.name: loss
    for loss in (
        Loss("cross_entropy", cross_entropy, "multiclass"),
        Loss("binary_cross_entropy", optax.sigmoid_binary_cross_entropy, "binary"),
        Loss("mse", optax.squared_error, "regression"),
        Loss("mae", _absolute_error, "regression"),
        Loss("huber", optax.huber_loss, "regression"),
    )
}


def resolve_loss(loss: str | Callable[..., Any]) -> Loss:
    if callable(loss) and not isinstance(loss, type):
        return Loss(name_of(loss), loss, "custom")
    return _NAMED[known_name("loss", loss, _NAMED)]
