"""Losses of logits."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fitkit.base.arguments import number_within, positive_number, whole_number
from fitkit.base.tasks import Shape, is_real, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.text import some
from fitkit.data.labels import Classes
from fitkit.errors import DataError, ShapeError
from fitkit.losses.base import Loss
from fitkit.losses.sums import as_float


def _at_targets(values: jax.Array, targets: jax.Array, shape: Shape) -> jax.Array:
    """Each position's value for its class, or the mean under its soft target. `shape` is that of the logits."""
    if targets.shape == shape:
        return jnp.where(targets > 0, as_float(targets) * values, 0).sum(-1)
    # A comparison, unlike a gather, has a gradient with no scatter.
    labels = targets.reshape(*shape[:-1], 1).astype(jnp.int32)
    return jnp.where(labels == jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1), values, 0).sum(-1)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -_at_targets(jax.nn.log_softmax(logits), targets, logits.shape)


def _checked_index(value: Any) -> int | None:
    return None if value is None else whole_number("ignore_index", value, least=-(2**31), most=2**31 - 1)


def _checked_weights(weights: Any) -> Any:
    if isinstance(weights, str):
        raise ValueError(
            f"class_weight is {weights!r}, but it must be a list or a dict of numbers. To balance the classes, give "
            "each the inverse of its share of the rows."
        )
    if weights is None:
        return None
    pairs = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
    checked = {np.asarray(key).item(): number_within(f"class_weight[{key!r}]", value, 0) for key, value in pairs}
    return checked if isinstance(weights, Mapping) else list(checked.values())


def _power_of(doubt: jax.Array, gamma: float) -> jax.Array:
    """Below a gamma of 1, the gradient at 0 would be infinite."""
    return jnp.maximum(doubt, jnp.finfo(doubt.dtype).eps) ** gamma


class CrossEntropy(Loss):
    """Of logits with the classes on the last axis, for a row or for each of its positions.

    `class_weight` is a list in the classes' order, or a dict by label in which the others weigh 1. It does not reach
    the metrics. Positions labelled `ignore_index` are left out of the loss and the metrics. The loss of a batch or a
    set is sum(w * loss) / sum(w) over all its positions.

    >>> CrossEntropy(label_smoothing=0.1, ignore_index=-1)
    cross_entropy(label_smoothing=0.1, ignore_index=-1)
    """

    plain_name, kind = "cross_entropy", "multiclass"

    def __init__(self, *, label_smoothing: float = 0.0, class_weight: Any = None, ignore_index: int | None = None):
        self.label_smoothing = number_within("label_smoothing", label_smoothing, 0, 1)
        self.class_weight, self.ignore_index = _checked_weights(class_weight), _checked_index(ignore_index)

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        found = f"The model returns {outputs} but the {what} are {targets}."
        if len(outputs) < 2 or outputs[-1] < 2:
            raise ShapeError(
                f'{found} "{self.plain_name}" needs an output for each class, so at least two. '
                'For one output that means yes or no, use loss="binary_cross_entropy".'
            )
        if targets == outputs and self.ignore_index is not None:
            raise ShapeError(f"{found} ignore_index needs class numbers, not one-hot targets. Use targets.argmax(-1).")
        if targets != outputs and not same_but_for_trailing_ones(outputs[:-1], targets):
            raise ShapeError(
                f'{found} "{self.plain_name}" needs class labels of shape {outputs[:-1]}, or one-hot targets of '
                "the outputs' shape. Change the model's last layer or the targets."
            )

    def _of_each_class(self, logits: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(logits)

    def _positions(self, outputs: jax.Array, targets: jax.Array, classes: Classes | None) -> tuple[jax.Array, Any]:
        weights = None
        if self.ignore_index is not None:
            real = is_real(targets.reshape(outputs.shape[:-1]), self.ignore_index)
            outputs, weights = jnp.where(real[..., None], outputs, 0), as_float(real)
        if self.class_weight is not None:
            own = _at_targets(jnp.asarray(self._weights_in_order(outputs.shape[-1], classes)), targets, outputs.shape)
            weights = own if weights is None else own * weights
        values = self._of_each_class(outputs)
        losses = -_at_targets(values, targets, outputs.shape)
        if self.label_smoothing:
            losses = (1 - self.label_smoothing) * losses - self.label_smoothing * values.mean(-1)
        return losses, weights

    def _weights_in_order(self, count: int, classes: Classes | None) -> list[float]:
        weights, names = self.class_weight, classes or range(count)
        if isinstance(weights, list):
            if len(weights) != count:
                raise DataError(f"class_weight has {len(weights)} entries, but the model has {count} classes.")
            return weights
        if unknown := [key for key in weights if key not in names]:
            raise DataError(f"class_weight names {some(unknown)}, but the classes are {some(names)}. Correct its keys.")
        return [weights.get(name, 1.0) for name in names]


class Focal(CrossEntropy):
    """Cross-entropy times (1 - p) ** gamma, so that what is already learned counts less."""

    plain_name = "focal"

    def __init__(self, gamma: float = 2.0, *, class_weight: Any = None, ignore_index: int | None = None) -> None:
        self.gamma = number_within("gamma", gamma, 0)
        super().__init__(class_weight=class_weight, ignore_index=ignore_index)

    def _of_each_class(self, logits: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax(logits)
        return _power_of(-jnp.expm1(logs), self.gamma) * logs


class BinaryCrossEntropy(Loss):
    """Of one logit for a row, for each of its labels or for each pixel.

    `pos_weight`, a number or one for each label, multiplies the loss of the positives.
    """

    plain_name, kind = "binary_cross_entropy", "binary"

    def __init__(self, *, label_smoothing: float = 0.0, pos_weight: Any = None, ignore_index: int | None = None):
        self.label_smoothing = number_within("label_smoothing", label_smoothing, 0, 1)
        self.pos_weight = (
            None if pos_weight is None else [positive_number("pos_weight", w) for w in np.ravel(pos_weight)]
        )
        self.ignore_index = _checked_index(ignore_index)

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        super().check_shapes(what, outputs, targets)
        labels = outputs[-1] if len(outputs) > 1 else 1
        if self.pos_weight and len(self.pos_weight) not in (1, labels):
            raise ShapeError(f"pos_weight has {len(self.pos_weight)} entries, but the model returns {labels} labels.")
        if self.ignore_index is not None and yes_or_no_task(outputs) == "multilabel":
            raise ShapeError(
                f"Outputs of shape {outputs} are several labels a row, among which none can be ignored. If they are "
                "the positions of a sequence, give the outputs a last axis of 1."
            )

    def _of(self, logits: jax.Array, chances: jax.Array) -> jax.Array:
        if self.pos_weight is None:
            return optax.sigmoid_binary_cross_entropy(logits, chances)
        positive = jnp.asarray(self.pos_weight) * chances * jax.nn.log_sigmoid(logits)
        return -positive - (1 - chances) * jax.nn.log_sigmoid(-logits)

    def _positions(self, outputs: jax.Array, targets: jax.Array, classes: Any) -> tuple[jax.Array, Any]:
        chances, real = as_float(targets).reshape(outputs.shape), None
        if self.ignore_index is not None:
            real = is_real(chances, self.ignore_index)
            outputs, chances = jnp.where(real, outputs, 0), jnp.where(real, chances, 0)
        if self.label_smoothing:
            chances = (1 - self.label_smoothing) * chances + self.label_smoothing / 2
        return self._of(outputs, chances), None if real is None else as_float(real)


class BinaryFocal(BinaryCrossEntropy):
    """The focal loss of single logits. With `alpha`, positives are multiplied by it and negatives by 1 - alpha."""

    plain_name = "binary_focal"

    def __init__(self, gamma: float = 2.0, *, alpha: float | None = None, ignore_index: int | None = None) -> None:
        self.gamma = number_within("gamma", gamma, 0)
        self.alpha = None if alpha is None else number_within("alpha", alpha, 0, 1)
        super().__init__(ignore_index=ignore_index)

    def _of(self, logits: jax.Array, chances: jax.Array) -> jax.Array:
        doubt = chances * jax.nn.sigmoid(-logits) + (1 - chances) * jax.nn.sigmoid(logits)
        balance = 1 if self.alpha is None else self.alpha * chances + (1 - self.alpha) * (1 - chances)
        return balance * _power_of(doubt, self.gamma) * super()._of(logits, chances)
