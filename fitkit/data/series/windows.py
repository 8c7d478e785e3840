"""Cutting a series into windows of inputs and targets, which are views of it and take no memory of their own."""

from typing import NamedTuple

import numpy as np

from fitkit.base.text import counted
from fitkit.data.memmap import sliding_windows
from fitkit.errors import DataError


class WindowSpec(NamedTuple):
    """How a series is cut.

    Attributes:
        window: The number of time steps in the inputs.
        horizon: The number of steps after those that are the targets, or 0 if there are no targets.
        stride: The number of steps from the start of one window to that of the next.
        target_channels: The positions of the channels that are forecast.
    """

    window: int
    horizon: int
    stride: int
    target_channels: tuple[int, ...]


def cut_windows(values: np.ndarray, spec: WindowSpec) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Return the inputs and the targets of each window of a (time, channels) array, and the step at which it starts."""
    last_start = len(values) - spec.window - spec.horizon
    if last_start < 0:
        raise _too_short_error(values, spec)
    # Windows without targets are for forecasting, so the last of them must end where the series does.
    first_start = 0 if spec.horizon else last_start % spec.stride
    starts = np.arange(first_start, last_start + 1, spec.stride)
    x = sliding_windows(values[first_start : last_start + spec.window], spec.window, spec.stride)
    if not spec.horizon:
        return x, None, starts
    future = values[spec.window :]
    if spec.target_channels != tuple(range(values.shape[1])):
        future = future.take(spec.target_channels, axis=1)
    return x, sliding_windows(future, spec.horizon, spec.stride), starts


def _too_short_error(values: np.ndarray, spec: WindowSpec) -> DataError:
    needs = f"window={spec.window}" + (f" and horizon={spec.horizon}" if spec.horizon else "")
    if values.shape[1] > len(values):
        fix = f"Time is the first axis of its shape, {values.shape}, so you may need to transpose it."
    elif len(values) >= spec.window:
        fix = "Shorten them; or, to forecast from these steps, pass horizon=None."
    else:
        fix = "Shorten the window, or pass more of the series."
    return DataError(
        f"series has {counted(len(values), 'time step')}, which is too short for {needs}: one row takes "
        f"{spec.window + spec.horizon:,}. {fix}"
    )
