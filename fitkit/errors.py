"""What fitkit raises and warns. Stops are not errors: a stopped fit returns."""

import logging
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from sys import _getframe


class DataError(ValueError):
    """The data cannot be used as it is. Raised before step 1, or for a stream or a source before its batch."""


class ShapeError(DataError):
    """Inputs do not fit the model, or its outputs do not fit the targets."""


class NoTargets(DataError):
    """The loss needs targets, and the data has none."""


class TrainingError(RuntimeError):
    """A run failed after it had begun."""


class NonFiniteLossError(TrainingError):
    """The loss or its gradient turned NaN or infinite at `step`, which counts from 1, at the rate `lr`.

    `rows` are the batch's places in the training set, if it has places. `layer` is the path of the first layer whose
    output or gradient was not finite, if one's was.
    """

    def __init__(self, message: str, step: int = 0, lr: float = math.nan, rows: list[int] | None = None) -> None:
        super().__init__(message)
        self.step, self.lr, self.rows = step, lr, rows
        self.layer: str | None = None


class MetricError(TrainingError):
    """Metrics failed on `split`. `metric` names the first, and `metrics` all of them."""

    def __init__(self, message: str, metrics: tuple[str, ...] = ("",), split: str = "") -> None:
        super().__init__(message)
        self.metric, self.metrics, self.split = metrics[0], metrics, split


class SyncError(TrainingError):
    """The results of steps on `split` could not be read from the device."""

    def __init__(self, message: str, split: str = "") -> None:
        super().__init__(message)
        self.split = split


class WorkerError(TrainingError):
    """Another process died or raised. `failures` says what is known of each, by index, or under None if not which."""

    def __init__(self, message: str, failures: Mapping[int | None, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


class CheckpointError(TrainingError):
    """What is at `path` could not be saved, is damaged, is too new, or belongs to a different run."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class FitWarning(UserWarning):
    """Something is doubtful, but the run can go on."""


def warn(message: str) -> None:
    """Give a `FitWarning` that points at the caller's own line."""
    package = Path(__file__).parent
    frame, level = _getframe(), 1
    while frame.f_back and package in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    if (logger := logging.getLogger("fitkit")).handlers:
        logger.warning("%s", message)
    warnings.warn(message, FitWarning, stacklevel=level)
