"""Losses that have settings.

Pass one as `fk.compile(loss=...)`. A loss with its default settings can be given by name, such as "cross_entropy",
and any function of `(outputs, targets)` is a loss too. Each loss can also be called, as in
`CrossEntropy()(logits, labels)`.
"""

from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal, CrossEntropy, Focal
from fitkit.losses.quantile import Quantile
from fitkit.losses.regression import Huber
from fitkit.losses.results import Weighted

__all__ = ["BinaryCrossEntropy", "BinaryFocal", "CrossEntropy", "Focal", "Huber", "Quantile", "Weighted"]
