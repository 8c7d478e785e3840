"""The fit() that JAX lacks. The names here, and in `fitkit.metrics`, are the public API."""

from fitkit.callbacks.base import Callback
from fitkit.callbacks.early_stopping import EarlyStopping
from fitkit.config import Config
from fitkit.data.dataset import Dataset
from fitkit.errors import DataError, FitWarning, NonFiniteLossError, ShapeError, TrainingError
from fitkit.history import History
from fitkit.model import CompiledModel, compile
from fitkit.predictions import Predictions
from fitkit.results import FitResult, Scores, TrainerState
from fitkit.trainer import Trainer
from fitkit.version import __version__

__all__ = [
    "Callback",
    "CompiledModel",
    "Config",
    "DataError",
    "Dataset",
    "EarlyStopping",
    "FitResult",
    "FitWarning",
    "History",
    "NonFiniteLossError",
    "Predictions",
    "Scores",
    "ShapeError",
    "Trainer",
    "TrainerState",
    "TrainingError",
    "__version__",
    "compile",
]
