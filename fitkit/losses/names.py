"""Turns what users pass as `loss=` into a `Loss`."""

from fitkit.base.arguments import known_name
from fitkit.base.keras_objects import keras_class_of
from fitkit.losses.base import FromFunction, Loss
from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal, CrossEntropy, Focal
from fitkit.losses.quantile import Quantile
from fitkit.losses.regression import AbsoluteError, Huber, SquaredError
from fitkit.losses.rowwise import RowFunction

LossLike = str | Loss | RowFunction

_CLASSES = (CrossEntropy, BinaryCrossEntropy, SquaredError, AbsoluteError, Huber, Quantile, Focal, BinaryFocal)
BUILT_IN_LOSSES = {loss_class.plain_name: loss_class for loss_class in _CLASSES}

# Each key lists Keras's names for one loss.
_KERAS_NAMES: dict[str, type[Loss]] = {
    "categorical_crossentropy CategoricalCrossentropy": CrossEntropy,
    "sparse_categorical_crossentropy SparseCategoricalCrossentropy": CrossEntropy,
    "binary_crossentropy BinaryCrossentropy bce BCE": BinaryCrossEntropy,
    "binary_focal_crossentropy BinaryFocalCrossentropy": BinaryFocal,
    "mean_squared_error MeanSquaredError MSE": SquaredError,
    "mean_absolute_error MeanAbsoluteError MAE": AbsoluteError,
    "Huber": Huber,
}
_CLASS_BY_KERAS_NAME = {name: loss_class for names, loss_class in _KERAS_NAMES.items() for name in names.split()}
# An error lists these too, so that a slip in one is not answered with the name of another loss.
_LISTED_KERAS_NAMES = ("categorical_crossentropy", "sparse_categorical_crossentropy", "binary_crossentropy")


def resolve_loss(loss: LossLike) -> Loss:
    """Return the `Loss` for a name, a function of `(outputs, targets)` or a loss object."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"A loss must be an object, but got the class {loss.__name__}. Add the parentheses.")
    if isinstance(loss, str) and loss in _CLASS_BY_KERAS_NAME:
        resolved = _CLASS_BY_KERAS_NAME[loss]()
        resolved.accepts_probabilities = resolved.classifies
        return resolved
    if callable(loss):
        _refuse_keras_cross_entropy(loss)
        return FromFunction(loss)
    name = known_name("loss", loss, [*BUILT_IN_LOSSES, *_LISTED_KERAS_NAMES])
    return BUILT_IN_LOSSES[name]()


def _refuse_keras_cross_entropy(loss: RowFunction) -> None:
    """Keras's losses take the targets first. Those of regression are symmetric, but a cross-entropy would be wrong."""
    name = keras_class_of(loss) or getattr(loss, "__name__", "")
    is_from_keras = keras_class_of(loss) or str(getattr(loss, "__module__", "")).startswith("keras.")
    if is_from_keras and name.lower().endswith("crossentropy") and name in _CLASS_BY_KERAS_NAME:
        raise TypeError(
            f'The loss {name} is one of Keras\'s, which takes its arguments in the other order. Write loss="{name}", '
            "which serves logits and probabilities alike. For settings such as label_smoothing, use "
            f"fk.losses.{_CLASS_BY_KERAS_NAME[name].__name__}(...), which takes logits."
        )
