"""What every chart needs: the range and the ticks of an axis, and fewer points for a long series."""

import math

import numpy as np

_MIN_RATIO_FOR_LOG_SCALE = 50


def round_ticks(low: float, high: float, max_intervals: int = 5, min_step: float = 0) -> list[float]:
    """Return evenly spaced ticks between `low` and `high`. Their step is 1, 2 or 5 times a power of ten."""
    rough_step = max((high - low) / max(max_intervals, 1), min_step)
    power = 10.0 ** math.floor(math.log10(rough_step))
    factor = next((factor for factor in (1, 2, 5) if factor * power >= rough_step), 10)
    step = power * factor
    return [multiple * step for multiple in range(math.ceil(low / step), math.floor(high / step) + 1)]


def padded_range(low: float, high: float) -> tuple[float, float]:
    """Return the range with a margin at both ends. It is never empty, even if `low` equals `high`."""
    margin = max((high - low) * 0.05, abs(high) * 1e-3)
    if margin == 0:
        margin = 1
    return low - margin, high + margin


def suits_log_scale(values: np.ndarray) -> bool:
    """Return whether the finite values are all positive and span a ratio wide enough for a logarithmic axis."""
    finite = values[np.isfinite(values)]
    if finite.size == 0:
        return False
    return bool(0 < finite.min() < finite.max() / _MIN_RATIO_FOR_LOG_SCALE)


def extreme_indices(values: np.ndarray, max_points: int) -> np.ndarray:
    """Return the sorted indices of about `max_points` values, chosen so that no spike is lost.

    The series is cut into buckets of equal size. Both of its ends are kept, and each bucket's lowest and highest value.
    """
    if len(values) <= max_points:
        return np.arange(len(values))
    bucket_size = math.ceil(2 * len(values) / max_points)
    buckets = np.pad(values, (0, -len(values) % bucket_size), mode="edge").reshape(-1, bucket_size)
    is_finite = np.isfinite(buckets)
    starts = np.arange(len(buckets)) * bucket_size
    lowest = starts + np.where(is_finite, buckets, np.inf).argmin(axis=1)
    highest = starts + np.where(is_finite, buckets, -np.inf).argmax(axis=1)
    return np.unique(np.concatenate([[0, len(values) - 1], lowest, highest]))


def bucket_means(values: np.ndarray, max_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut a series into at most `max_points` buckets, and return the middle index and the mean of each."""
    if len(values) <= max_points:
        return np.arange(len(values)), values
    edges = np.linspace(0, len(values), max_points + 1).astype(int)
    middles = (edges[:-1] + edges[1:] - 1) / 2
    means = np.add.reduceat(values, edges[:-1], dtype=float) / np.diff(edges)
    return middles, means
