"""A curve of any length in fixed memory."""

from typing import NamedTuple

import numpy as np

_BUCKETS = 2048
RECENT_STEPS = 1000


class Points(NamedTuple):
    """Each point stands for a stretch of steps. Its lowest and highest values keep spikes visible."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _merged(cells: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`cells` has lines of count, sum of x, sum of y, lowest and highest; neighbours of one group become one."""
    starts = np.flatnonzero(np.diff(groups, prepend=-np.inf))
    joins = (np.add, np.add, np.add, np.minimum, np.maximum)
    return np.array([join.reduceat(line, starts) for join, line in zip(joins, cells, strict=True)])


class Series:
    """Values by step, which never falls. Those that are not finite are left out."""

    def __init__(self) -> None:
        self._whole = self._recent = np.empty((5, 0))
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._width = 1
        self.count = 0

    def add(self, steps: object, values: object) -> None:
        xs, ys = np.array(steps, float, ndmin=1), np.array(values, float, ndmin=1)
        is_finite = abs(ys) < 1e300
        if is_finite.any():
            self._waiting.append((xs[is_finite], ys[is_finite]))
            self.count += int(is_finite.sum())
        if len(self._waiting) > 64:
            self._settle()

    def _settle(self) -> None:
        if self._waiting:
            xs, ys = map(np.concatenate, zip(*self._waiting, strict=True))
            new, self._waiting = np.array([np.ones(len(xs)), xs, ys, ys, ys]), []
            self._recent = np.concatenate([self._recent, new], 1)[:, -RECENT_STEPS:].copy()
            whole = np.concatenate([self._whole, new], 1)
            while whole.shape[1] > _BUCKETS:
                self._width *= 2 if xs[-1] > self._width * _BUCKETS / 2 else 1
                whole = _merged(whole, whole[1] / whole[0] // self._width)
            self._whole = whole

    def points(self, most: int, since: float | None = None) -> Points:
        """The whole curve, or its recent part from step `since` on, in about `most` points."""
        self._settle()
        cells = self._whole if since is None else self._recent[:, self._recent[1] >= since]
        if cells.shape[1] > most:
            xs = cells[1] / cells[0]
            # A width that is a power of two keeps the stretches still while the curve grows.
            cells = _merged(cells, xs // 2 ** np.ceil(np.log2(max(xs[-1] - xs[0], 1) / most)))
        return Points(cells[1] / cells[0], cells[2] / cells[0], cells[3], cells[4])
