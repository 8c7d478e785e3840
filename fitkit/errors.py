"""What fitkit raises and warns. Stops are not errors: a stopped fit returns."""

import warnings
from pathlib import Path
from sys import _getframe


class DataError(ValueError):
    """The data cannot be used as it is. Raised before step 1."""


class ShapeError(DataError):
    """Inputs do not fit the model, or its outputs do not fit the targets."""


class TrainingError(RuntimeError):
    """A run failed after it had begun."""


class NonFiniteLossError(TrainingError):
    """The training loss turned NaN or infinite at `step`, which counts from 1."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class FitWarning(UserWarning):
    """Something is doubtful, but the run can go on."""


def warn(message: str) -> None:
    """Give a `FitWarning` that points at the caller's own line."""
    package = Path(__file__).parent
    frame, level = _getframe(), 1
    while frame.f_back and package in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)
