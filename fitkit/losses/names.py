"""Turns what users pass as `loss=` into a `Loss`."""

from fitkit.base.arguments import known_name
from fitkit.losses.base import FromFunction, Loss
from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal, CrossEntropy, Focal
from fitkit.losses.quantile import Quantile
from fitkit.losses.regression import AbsoluteError, Huber, SquaredError
from fitkit.losses.rowwise import RowFunction

LossLike = str | Loss | RowFunction

_CLASSES = (CrossEntropy, BinaryCrossEntropy, SquaredError, AbsoluteError, Huber, Quantile, Focal, BinaryFocal)
_CLASS_BY_NAME = {loss_class.plain_name: loss_class for loss_class in _CLASSES}


def resolve_loss(loss: LossLike) -> Loss:
    """Return the `Loss` for a name, a function of `(outputs, targets)` or a loss object."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"A loss must be an object, but got the class {loss.__name__}. Add the parentheses.")
    if callable(loss):
        return FromFunction(loss)
    name = known_name("loss", loss, _CLASS_BY_NAME)
    return _CLASS_BY_NAME[name]()
