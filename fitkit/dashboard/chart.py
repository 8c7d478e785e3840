"""The plot of one metric."""

from collections.abc import Sequence

import numpy as np
from textual_plot import AxisFormatter, HiResMode, PlotWidget

from fitkit.dashboard.panels import Curve
from fitkit.dashboard.series import Points
from fitkit.render.ticks import padded, round_numbers


class _Axis(AxisFormatter):
    def __init__(self, most: int, *, is_log: bool = False, least_step: float = 0) -> None:
        self._most, self._is_log, self._least_step = most, is_log, least_step

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        if not self._is_log:
            return round_numbers(min_, max_, self._most, self._least_step)
        decades = round_numbers(min_ - 1, max_, self._most, least_step=1)
        between = np.log10([1, 2, 5] if max_ - min_ < self._most / 3 else [1])
        ticks = [tick for decade in decades for tick in (decade + between).tolist() if min_ <= tick <= max_]
        return ticks if len(ticks) > 1 else np.log10(round_numbers(10**min_, 10**max_, self._most)).tolist()

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [_short(10**tick if self._is_log else tick) for tick in ticks]


def _short(value: float) -> str:
    scale, suffix = next((pair for pair in ((1e6, "M"), (1e3, "k")) if 1 <= abs(value) / pair[0] < 1e3), (1, ""))
    return text if len(text := f"{value / scale:.5g}{suffix}") <= 8 else f"{value:.1e}"


def _logarithms(points: Points) -> Points:
    """What is not above 0 is left out."""
    x, mean, low, high = (line[points.mean > 0] for line in points)
    return Points(x, np.log10(mean), np.log10(np.where(low > 0, low, mean)), np.log10(high))


class Chart(PlotWidget, can_focus=False):
    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)

    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 9

    def draw(self, curves: Sequence[Curve], since: float | None, is_log: bool) -> None:
        """The line is the mean of each stretch of steps, and the faint lines its lowest and highest value."""
        self.clear()
        lines = [curve.series.points(max(10, 3 * (self.size.width - 10) // 2), since) for curve in curves]
        pairs = zip(curves, map(_logarithms, lines) if is_log else lines, strict=True)
        drawn = [(curve, points) for curve, points in pairs if len(points.x)]
        every = Points(*map(np.concatenate, zip(*(points for _, points in drawn), strict=True))) if drawn else None
        first = since or 0
        self.set_xlimits(first, max(first + 1, every.x.max() * 1.01 - first * 0.01) if every else first + 1)
        self.set_ylimits(*padded(every.low.min(), every.high.max()) if every else (0, 1))
        self.set_x_formatter(_Axis((self.size.width - 10) // 10, least_step=1))
        self.set_y_formatter(_Axis(max(3, self.size.height // 2), is_log=is_log))
        for curve, (x, _, low, high) in drawn:
            if (low != high).any():
                self.plot(x, low, curve.faint, HiResMode.BRAILLE)
                self.plot(x, high, curve.faint, HiResMode.BRAILLE)
        for curve, (x, mean, _, _) in drawn:
            self.plot(x, mean, curve.colour, HiResMode.BRAILLE)
        for curve, (x, mean, _, _) in drawn:
            if curve.mark != "─" or len(x) == 1:
                marked = slice(None, None, -1 - len(x) // max(1, self.size.width // 8))
                self.scatter(x[marked], mean[marked], curve.mark, curve.colour)
