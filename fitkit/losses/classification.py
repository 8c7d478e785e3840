"""Losses for classification. All of them take logits, not probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import ArrayLike

from fitkit.base.arguments import number_within, positive_number, whole_number
from fitkit.base.tasks import Shape, is_real, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.text import short_list
from fitkit.data.frames import pandas_index
from fitkit.data.labels import Classes
from fitkit.errors import DataError, ShapeError, warn
from fitkit.losses.base import Loss
from fitkit.losses.sums import as_float

Label = Any  # A class as the user names it: a number or text.
ClassWeights = Mapping[Label, float] | Iterable[float]
# The same once checked.
WeightsByClass = list[float] | dict[Label, float]

# The name, in a trace, of the targets of a cross-entropy that the user's own code calls. The checks look for it.
CALLED_TARGETS = "fitkit_called_targets"


class LabelledWeights(list[float]):
    """Weights from a pandas series, such as `1 / y.value_counts()`, whose order need not be the classes'."""

    labels: tuple[Label, ...] = ()

    def in_order(self, classes: Sequence[Label], argument: str = "class_weight") -> list[float]:
        """Return the weights in the order of `classes` if their labels are those, and otherwise as they come."""
        if set(self.labels) == set(classes):
            return [self[self.labels.index(label)] for label in classes]
        if list(self.labels) != sorted(self.labels):
            warn(
                f"{argument} has the index [{short_list(self.labels)}], but the classes are [{short_list(classes)}], "
                "so they are paired by position. Label both the same way, or if you mean this, pass a list."
            )
        return list(self)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the plain cross-entropy at each position. The targets are class numbers or probabilities."""
    return -_select_target(jax.nn.log_softmax(logits), targets, logits.shape)


class CrossEntropy(Loss):
    """The softmax cross-entropy, for choosing one class among several.

    The model returns logits with the classes on the last axis, for each row or for each of its positions. The
    targets are labels, one-hot vectors or probabilities. The loss of a batch or of a whole set is
    `sum(weight * loss) / sum(weight)` over all its positions.

    Args:
        label_smoothing: The share of each target, from 0 to 1, that is spread evenly over all classes.
        class_weight: How much each class counts: a list in the order of the classes, or a dict by label, in which
            a missing class has the weight 1. The metrics do not use it.
        ignore_index: A label, such as that of padding, whose positions are left out of the loss and the metrics.

    >>> CrossEntropy(label_smoothing=0.1, ignore_index=-1)
    cross_entropy(label_smoothing=0.1, ignore_index=-1)
    """

    plain_name = "cross_entropy"
    kind = "multiclass"

    def __init__(
        self, *, label_smoothing: float = 0.0, class_weight: ClassWeights | None = None, ignore_index: int | None = None
    ) -> None:
        self.label_smoothing = number_within("label_smoothing", label_smoothing, 0, 1)
        self.class_weight = checked_class_weight(class_weight)
        self.ignore_index = _checked_ignore_index(ignore_index)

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

    def _checked_position_losses(
        self, outputs: jax.typing.ArrayLike, targets: jax.typing.ArrayLike
    ) -> tuple[jax.Array, jax.Array | None]:
        return super()._checked_position_losses(outputs, checkpoint_name(jnp.asarray(targets), CALLED_TARGETS))

    def _position_losses(
        self, outputs: jax.Array, targets: jax.Array, classes: Classes | None
    ) -> tuple[jax.Array, jax.Array | None]:
        weights = None
        if self.ignore_index is not None:
            counted = is_real(targets.reshape(outputs.shape[:-1]), self.ignore_index)
            outputs = jnp.where(counted[..., None], outputs, 0)
            weights = as_float(counted)
        if self.class_weight is not None:
            class_weights = _in_class_order(self.class_weight, outputs.shape[-1], classes)
            target_weights = _select_target(jnp.asarray(class_weights), targets, outputs.shape)
            weights = target_weights if weights is None else target_weights * weights
        log_probs = self._log_probs(outputs)
        losses = -_select_target(log_probs, targets, outputs.shape)
        if self.label_smoothing:
            losses = (1 - self.label_smoothing) * losses - self.label_smoothing * log_probs.mean(-1)
        return losses, weights

    def _log_probs(self, logits: jax.Array) -> jax.Array:
        """Return each class's log-probability, times any factor that a subclass applies."""
        return jax.nn.log_softmax(logits)


class Focal(CrossEntropy):
    """The focal loss: the cross-entropy times `(1 - p) ** gamma`, where `p` is the right class's probability.

    Rows that the model already gets right count less, which helps when a few classes dominate. The outputs and
    targets are those of `CrossEntropy`.

    Args:
        gamma: How strongly easy rows are discounted. 0 gives the cross-entropy.
        class_weight: How much each class counts: a list in the order of the classes, or a dict by label, in which
            a missing class has the weight 1. The metrics do not use it.
        ignore_index: A label, such as that of padding, whose positions are left out of the loss and the metrics.

    >>> Focal(gamma=1)
    focal(gamma=1.0)
    """

    plain_name = "focal"

    def __init__(
        self, gamma: float = 2.0, *, class_weight: ClassWeights | None = None, ignore_index: int | None = None
    ) -> None:
        self.gamma = number_within("gamma", gamma, 0)
        super().__init__(class_weight=class_weight, ignore_index=ignore_index)

    def _log_probs(self, logits: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(logits)
        return _focal_factor(-jnp.expm1(log_probs), self.gamma) * log_probs


class BinaryCrossEntropy(Loss):
    """The sigmoid cross-entropy, for answers of yes or no.

    The model returns one logit for each row, for each of its labels or for each pixel. The targets have the same
    shape, and are labels or probabilities.

    Args:
        label_smoothing: The share of each target, from 0 to 1, that is replaced by one half.
        pos_weight: A factor for the loss of the positives: one number, or one for each label. A pandas series is
            matched to the targets' columns by name.
        ignore_index: A target value whose positions are left out of the loss and the metrics. It cannot be used
            with several labels to a row.

    >>> BinaryCrossEntropy(pos_weight=3)
    binary_cross_entropy(pos_weight=[3.0])
    """

    plain_name = "binary_cross_entropy"
    kind = "binary"

    def __init__(
        self, *, label_smoothing: float = 0.0, pos_weight: ArrayLike | None = None, ignore_index: int | None = None
    ) -> None:
        self.label_smoothing = number_within("label_smoothing", label_smoothing, 0, 1)
        self.pos_weight = _checked_pos_weight(pos_weight)
        self.ignore_index = _checked_ignore_index(ignore_index)

    def check_shapes(self, what: str, outputs: Shape, targets: Shape) -> None:
        super().check_shapes(what, outputs, targets)
        num_labels = outputs[-1] if len(outputs) > 1 else 1
        if self.pos_weight and len(self.pos_weight) not in (1, num_labels):
            raise ShapeError(
                f"pos_weight has {len(self.pos_weight)} entries, but the model returns {num_labels} labels."
            )
        if self.ignore_index is not None and yes_or_no_task(outputs) == "multilabel":
            raise ShapeError(
                f"Outputs of shape {outputs} are several labels a row, among which none can be ignored. If they are "
                "the positions of a sequence, give the outputs a last axis of 1."
            )

    def _position_losses(
        self, outputs: jax.Array, targets: jax.Array, classes: Classes | None
    ) -> tuple[jax.Array, jax.Array | None]:
        targets = as_float(targets).reshape(outputs.shape)
        counted = None
        if self.ignore_index is not None:
            counted = is_real(targets, self.ignore_index)
            outputs = jnp.where(counted, outputs, 0)
            targets = jnp.where(counted, targets, 0)
        if self.label_smoothing:
            targets = (1 - self.label_smoothing) * targets + self.label_smoothing / 2
        losses = self._elementwise(outputs, targets, classes)
        weights = None if counted is None else as_float(counted)
        return losses, weights

    def _elementwise(self, logits: jax.Array, targets: jax.Array, labels: Classes | None) -> jax.Array:
        """Return the loss of each logit, given the probability that its answer is yes."""
        if self.pos_weight is None:
            return optax.sigmoid_binary_cross_entropy(logits, targets)
        factors = self.pos_weight
        if isinstance(factors, LabelledWeights) and labels and len(factors) > 1:
            factors = factors.in_order(labels, "pos_weight")
        positive_term = jnp.asarray(factors) * targets * jax.nn.log_sigmoid(logits)
        return -positive_term - (1 - targets) * jax.nn.log_sigmoid(-logits)


class BinaryFocal(BinaryCrossEntropy):
    """The focal loss for answers of yes or no: the sigmoid cross-entropy times `(1 - p) ** gamma`.

    Here `p` is the probability of the right answer. The outputs and targets are those of `BinaryCrossEntropy`.

    Args:
        gamma: How strongly easy cases are discounted. 0 gives the cross-entropy.
        alpha: If given, the loss of the positives is multiplied by `alpha`, and that of the negatives by
            `1 - alpha`.
        ignore_index: A target value whose positions are left out of the loss and the metrics. It cannot be used
            with several labels to a row.

    >>> BinaryFocal(alpha=0.25)
    binary_focal(alpha=0.25)
    """

    plain_name = "binary_focal"

    def __init__(self, gamma: float = 2.0, *, alpha: float | None = None, ignore_index: int | None = None) -> None:
        self.gamma = number_within("gamma", gamma, 0)
        self.alpha = None if alpha is None else number_within("alpha", alpha, 0, 1)
        super().__init__(ignore_index=ignore_index)

    def _elementwise(self, logits: jax.Array, targets: jax.Array, labels: Classes | None) -> jax.Array:
        error_probs = targets * jax.nn.sigmoid(-logits) + (1 - targets) * jax.nn.sigmoid(logits)
        balance = 1 if self.alpha is None else self.alpha * targets + (1 - self.alpha) * (1 - targets)
        return balance * _focal_factor(error_probs, self.gamma) * super()._elementwise(logits, targets, labels)


def weights_of_rows(
    class_weight: WeightsByClass, output_shape: Shape, targets: jax.Array, classes: Classes | None, *, is_binary: bool
) -> jax.Array:
    """Return the weight of each row's class, under any loss. The keys of a dict may be labels or class numbers."""
    rows = output_shape[0]
    has_one_output = same_but_for_trailing_ones(output_shape, (rows,))
    if len(output_shape) > 2 or (is_binary and not has_one_output):
        raise ShapeError(
            f"class_weight needs one class for each row, but the outputs of shape {output_shape} hold several answers "
            "a row. Use fk.losses.CrossEntropy(class_weight=...) for positions, or "
            "fk.losses.BinaryCrossEntropy(pos_weight=...) for several labels."
        )
    if classes and isinstance(classes[0], str) and isinstance(class_weight, dict):
        classes = classes if any(isinstance(label, str) for label in class_weight) else None
    if not has_one_output:
        weights = jnp.asarray(_in_class_order(class_weight, output_shape[-1], classes))
        return _select_target(weights, targets, output_shape)
    of_no, of_yes = _in_class_order(class_weight, 2, classes)[:2]
    is_yes = as_float(targets).reshape(rows)
    return is_yes * of_yes + (1 - is_yes) * of_no


def _select_target(class_values: jax.Array, targets: jax.Array, logits_shape: Shape) -> jax.Array:
    """Return each position's value for its target class, or the values' mean under its target probabilities."""
    if targets.shape == logits_shape:
        return jnp.where(targets > 0, as_float(targets) * class_values, 0).sum(-1)
    # A comparison, unlike a gather, has a gradient with no scatter.
    labels = targets.reshape(*logits_shape[:-1], 1).astype(jnp.int32)
    class_numbers = jax.lax.broadcasted_iota(jnp.int32, logits_shape, len(logits_shape) - 1)
    return jnp.where(labels == class_numbers, class_values, 0).sum(-1)


def _focal_factor(error_probs: jax.Array, gamma: float) -> jax.Array:
    """Return `error_probs ** gamma`, keeping the base above 0, where a gamma below 1 has an infinite gradient."""
    return jnp.maximum(error_probs, jnp.finfo(error_probs.dtype).eps) ** gamma


def _in_class_order(class_weight: WeightsByClass, num_classes: int, classes: Classes | None) -> list[float]:
    """Return one weight for each of the model's classes."""
    labels = classes or range(num_classes)
    if isinstance(class_weight, list):
        if len(class_weight) != num_classes:
            raise DataError(f"class_weight has {len(class_weight)} entries, but the model has {num_classes} classes.")
        return class_weight.in_order(labels) if isinstance(class_weight, LabelledWeights) else class_weight
    unknown = [label for label in class_weight if label not in labels]
    if unknown:
        raise DataError(
            f"class_weight names {short_list(unknown)}, but the classes are {short_list(labels)}. Correct its keys."
        )
    return [class_weight.get(label, 1.0) for label in labels]


def checked_class_weight(class_weight: ClassWeights | None) -> WeightsByClass | None:
    """Return the weights, and their labels, as plain Python values, whose repr is the same in every NumPy."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str):
        raise ValueError(
            f"class_weight is {class_weight!r}, but it must be a list or a dict of numbers. To balance the classes, "
            'give each the inverse of its share of the rows, or use model.fit(x, y, class_weight="balanced").'
        )
    if isinstance(class_weight, Mapping):
        return {
            np.asarray(label).item(): number_within(f"class_weight[{label!r}]", weight, 0)
            for label, weight in class_weight.items()
        }
    weights = [number_within(f"class_weight[{index}]", weight, 0) for index, weight in enumerate(class_weight)]
    return _with_labels_of(class_weight, weights)


def _with_labels_of(given: object, weights: list[float]) -> list[float]:
    if (labels := pandas_index(given)) is None or len(labels) != len(weights):
        return weights
    labelled = LabelledWeights(weights)
    labelled.labels = tuple(labels.tolist())
    return labelled


def _checked_pos_weight(pos_weight: ArrayLike | None) -> list[float] | None:
    if pos_weight is None:
        return None
    return _with_labels_of(pos_weight, [positive_number("pos_weight", weight) for weight in np.ravel(pos_weight)])


def _checked_ignore_index(ignore_index: int | None) -> int | None:
    if ignore_index is None:
        return None
    return whole_number("ignore_index", ignore_index, least=-(2**31), most=2**31 - 1)
