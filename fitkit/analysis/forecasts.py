"""Reading one row of predictions as the forecast of a series: its past, what came true, and what was predicted."""

from typing import NamedTuple

import numpy as np

from fitkit.analysis.prediction_data import PredictionData
from fitkit.base.arguments import known_name, whole_number
from fitkit.base.trees import is_tree
from fitkit.errors import DataError, ShapeError


class Forecast(NamedTuple):
    """One target's values over time.

    Attributes:
        name: The target's name, or "" if it has none.
        past: The values in the inputs.
        truth: The values that followed, if they are known.
        predicted: The forecast of those.
        by_quantile: The forecast of each quantile, if there are several.
    """

    name: str
    past: np.ndarray
    truth: np.ndarray | None
    predicted: np.ndarray
    by_quantile: dict[float, np.ndarray]


def forecast_in(data: PredictionData, row: int, target: str | int) -> Forecast:
    """Return a row's forecast of one target, which is given by its name or by its place among the targets."""
    if data.x is None or is_tree(data.x):
        raise DataError("plot_forecast draws one input, but there are several. Choose it: p.with_x(p.x[key]).")
    past = np.asarray(data.x[row], float)
    predicted = np.asarray(data.decoded[row], float)
    if past.ndim not in (1, 2) or predicted.ndim > 2:
        raise ShapeError(
            f"plot_forecast needs rows with inputs of (window, channels) and forecasts of (horizon, targets), but they "
            f"are {past.shape} and {predicted.shape}."
        )
    past = past.reshape(len(past), -1)
    channels = _target_channels(data, past.shape[1], predicted)
    names = [data.columns[channel] for channel in channels] if data.columns and data.x.ndim == 3 else []
    if isinstance(target, str) and names:
        target = names.index(known_name("target", target, names))
    target = whole_number("target", target, least=0, most=len(channels) - 1)

    def over_time(values: np.ndarray) -> np.ndarray:
        return np.asarray(values, float).reshape(-1, len(channels))[:, target]

    quantiles = enumerate(data.quantiles or ())
    return Forecast(
        name=names[target] if names else "",
        past=past[:, channels[target]],
        truth=None if data.targets is None else over_time(data.targets[row]),
        predicted=over_time(predicted),
        by_quantile={level: over_time(data.outputs[row][..., place]) for place, level in quantiles},
    )


def _target_channels(data: PredictionData, channel_count: int, predicted: np.ndarray) -> tuple[int, ...]:
    """Return, for each target, the channel of the inputs that holds its past."""
    channels = data.target_channels or tuple(range(channel_count))
    has_all_targets = predicted.shape[-1:] == (len(channels),) or (len(channels) == 1 and predicted.ndim < 2)
    if not has_all_targets or max(channels) >= channel_count:
        raise ShapeError(
            f"A row's inputs have {channel_count} channels and its forecast is {predicted.shape}, so plot_forecast "
            "cannot tell which channel is the past of a target. Pass target= to Dataset.from_series, or keep only the "
            "targets' channels, as in p.with_x(p.x[..., [0]])."
        )
    return channels
