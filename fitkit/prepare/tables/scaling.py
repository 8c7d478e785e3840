"""Robust scaling: by the median and the quartiles, with a smooth limit on what lies far outside them."""

import numpy as np

# Scaled values approach this bound, and never reach it.
LIMIT = 3.0
# Before that, they are clipped to this, so that their squares fit in float32.
LARGEST_SCALED = 1e9

QUANTILES = 25

_MOST_SAMPLED_ROWS = 100_000
_ROWS_FOR_QUANTILES = 10_000
# The scale is at least this share of the range of the middle 98%, so that a long tail is not all pressed to the limit.
_LEAST_SHARE_OF_RANGE = 1 / 6


def sample_rows(count: int, most: int) -> np.ndarray:
    """Return at most `most` of `count` row numbers, in a random order that is the same every time."""
    # NumPy promises that this generator's stream never changes, so a resumed run learns the same values.
    generator = np.random.RandomState(0)
    if count <= most:
        return generator.permutation(count)
    # One row from each of `most` equal stretches.
    starts = np.arange(most + 1, dtype=np.int64) * count // most
    return generator.permutation(generator.randint(starts[:-1], starts[1:], dtype=np.int64))


def _evenly_spaced(values: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of the values. The step is odd, so that rows which alternate are both among them."""
    return values[:: -(-len(values) // most) | 1]


def center_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the robust scale of finite values. The scale is above 0."""
    sample = _evenly_spaced(values, _MOST_SAMPLED_ROWS)
    least, low, median, high, most = np.quantile(np.sort(sample), [0.01, 0.25, 0.5, 0.75, 0.99])
    if high > low:
        return float(median), float(max(high - low, (most - least) * _LEAST_SHARE_OF_RANGE))
    # Most rows share one value, so the scale is how far the others typically are from it.
    distances = abs(values[values != median] - median)
    return float(median), float(np.median(distances)) if len(distances) else 1.0


def quantiles_of(values: np.ndarray) -> list[float]:
    """Return `QUANTILES` of some finite values, evenly spaced by rank from the least to the greatest."""
    sample = _evenly_spaced(values, _ROWS_FOR_QUANTILES)
    return np.quantile(sample, np.linspace(0, 1, QUANTILES), method="nearest").astype(float).tolist()


def scaled(values: np.ndarray, center: float, scale: float) -> np.ndarray:
    """Return `z / sqrt(1 + (z / 3)²)` as float32, where `z = (value - center) / scale`. A gap becomes 0."""
    z = values - center
    z /= scale
    z = np.clip(z, -LARGEST_SCALED, LARGEST_SCALED, out=z).astype(np.float32)
    z[np.isnan(z)] = 0
    return z / np.sqrt(1 + np.square(z / LIMIT))
