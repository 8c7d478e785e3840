"""From what users write in `loss=` to loss objects."""

from typing import Any

from fitkit.base.arguments import known_name
from fitkit.losses.base import FromFunction, Loss
from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal, CrossEntropy, Focal
from fitkit.losses.regression import AbsoluteError, Huber, SquaredError

_KINDS = (CrossEntropy, BinaryCrossEntropy, SquaredError, AbsoluteError, Huber, Focal, BinaryFocal)
_NAMED = {kind.plain_name: kind for kind in _KINDS}


def resolve_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"A loss must be an object, but got the class {loss.__name__}. Add the parentheses.")
    return FromFunction(loss) if callable(loss) else _NAMED[known_name("loss", loss, _NAMED)]()
