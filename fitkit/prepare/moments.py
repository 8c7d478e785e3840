"""The mean and the standard deviation along the last axis of arrays that are read piece by piece."""

import numpy as np

from fitkit.data.memmap import as_windows
from fitkit.data.ragged.array import Ragged

_VALUES_PER_BLOCK = 1 << 18
# A deviation below this share of the mean is the rounding noise of a constant.
_ROUNDING_NOISE = 1e-12


def width_of(array: np.ndarray) -> int:
    """Return the number of an array's channels. One whose rows, or whose positions, are single numbers has one."""
    values = array.values if isinstance(array, Ragged) else array
    return values.shape[-1] if values.ndim > 1 else 1


class Moments:
    """Gathers the statistics of each channel in float64. Values that are not finite do not count."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._count = np.zeros(width)
        self._mean = np.zeros(width)
        self._squared_deviations = np.zeros(width)

    def add(self, array: np.ndarray, weights: np.ndarray | None) -> None:
        """Take in more rows. Those whose weight is 0 are left out, since they often hold a filler such as -999."""
        if isinstance(array, Ragged):
            weights = None if weights is None else np.repeat(weights, array.lengths)
            array = array.values
        repeats = None
        if weights is None and (windows := as_windows(array)):
            array = windows.series
            repeats = windows.step_counts()
        rows_per_block = max(1, _VALUES_PER_BLOCK * len(array) // max(1, array.size))
        for start in range(0, len(array), rows_per_block):
            block = np.asarray(array[start : start + rows_per_block], np.float64)
            if weights is not None:
                block = block[weights[start : start + rows_per_block] > 0]
            own_repeats = None if repeats is None else repeats[start : start + rows_per_block]
            self._add_block(block.reshape(-1, self.width), own_repeats)

    def center_and_scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each channel's mean and standard deviation. A constant or empty channel gets the scale 1."""
        deviation = np.sqrt(self._squared_deviations / np.maximum(self._count, 1))
        scale = np.where(deviation > _ROUNDING_NOISE * abs(self._mean), deviation, 1.0)
        return tuple(self._mean.tolist()), tuple(scale.tolist())

    def _add_block(self, block: np.ndarray, repeats: np.ndarray | None) -> None:
        """Merge a block's mean and its deviations from that. Unlike sums of squares, these survive a large mean.

        `repeats` says how often each of the block's rows counts. None stands for once.
        """
        channels = np.ascontiguousarray(block.T)  # NumPy sums a contiguous axis pairwise, which rounds less.
        is_finite = np.isfinite(channels)

        def total(values: np.ndarray) -> np.ndarray:
            return (values if repeats is None else values * repeats).sum(1)

        count = total(is_finite)
        mean = total(np.where(is_finite, channels, 0)) / np.maximum(count, 1)
        squared_deviations = total(np.square(np.where(is_finite, channels - mean[:, None], 0)))

        share = count / np.maximum(self._count + count, 1)
        shift = mean - self._mean
        self._squared_deviations += squared_deviations + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count
