"""Losses with settings. The plain ones go by name, and any function of (outputs, targets) is a loss too."""

from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal, CrossEntropy, Focal
from fitkit.losses.regression import Huber

__all__ = ["BinaryCrossEntropy", "BinaryFocal", "CrossEntropy", "Focal", "Huber"]
