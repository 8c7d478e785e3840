"""The range and the marks of a chart's axis."""

import math

import numpy as np


def round_numbers(low: float, high: float, most: int = 5, least_step: float = 0) -> list[float]:
    rough = max((high - low) / max(most, 1), least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next((times for times in (1, 2, 5) if times * power >= rough), 10)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def padded(low: float, high: float) -> tuple[float, float]:
    """A range with some room around the values, also if they are all the same."""
    margin = max((high - low) * 0.05, abs(high) * 1e-3) or 1
    return low - margin, high + margin


def suits_a_log_scale(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() / 50 > finite.min())
