"""The dashboard's plot of one metric."""

from collections.abc import Sequence

import numpy as np
from textual_plot import AxisFormatter, HiResMode, PlotWidget

from fitkit.dashboard.panels import PLAIN_LINE, Curve, CurveStyle
from fitkit.dashboard.series import Points
from fitkit.render.axes import padded_range, round_ticks

_MAX_LABEL_LENGTH = 8
_MARGIN_COLUMNS = 10
_COLUMNS_PER_TICK = 10
_COLUMNS_PER_MARKER = 8


class Chart(PlotWidget, can_focus=False):
    """Plots curves against the step. A line shows the mean of each range of steps, and faint lines its extremes."""

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)

    def on_mount(self) -> None:
        self.margin_top = 0
        self.margin_bottom = 1
        self.margin_left = _MAX_LABEL_LENGTH + 1

    def draw(self, curves: Sequence[Curve], since: float | None, is_log: bool) -> None:
        """Replace the plot with `curves`: whole, or from step `since` on."""
        self.clear()
        columns = self.size.width - _MARGIN_COLUMNS
        max_points = max(10, 3 * columns // 2)
        lines: list[tuple[Points, CurveStyle]] = []
        for curve in curves:
            points = curve.series.points(max_points, since)
            if is_log:
                points = _log10(points)
            if len(points.x):
                lines.append((points, curve.style))

        self._set_limits([points for points, _ in lines], first_step=since or 0)
        self.set_x_formatter(_Ticks(columns // _COLUMNS_PER_TICK, min_step=1))
        self.set_y_formatter(_Ticks(max(3, self.size.height // 2), is_log=is_log))

        # What is drawn later covers what was drawn before, so each layer is finished before the next.
        for points, style in lines:
            if (points.low != points.high).any():
                self.plot(points.x, points.low, style.faint_colour, HiResMode.BRAILLE)
                self.plot(points.x, points.high, style.faint_colour, HiResMode.BRAILLE)
        for points, style in lines:
            self.plot(points.x, points.mean, style.colour, HiResMode.BRAILLE)
        for points, style in lines:
            if style.marker != PLAIN_LINE or len(points.x) == 1:
                self._draw_markers(points, style)

    def _set_limits(self, lines: Sequence[Points], first_step: float) -> None:
        if not lines:
            self.set_xlimits(first_step, first_step + 1)
            self.set_ylimits(0, 1)
            return
        last_step = max(points.x.max() for points in lines)
        right_edge = last_step * 1.01 - first_step * 0.01  # A margin of 1% of the range.
        self.set_xlimits(first_step, max(first_step + 1, right_edge))
        lowest = min(points.low.min() for points in lines)
        highest = max(points.high.max() for points in lines)
        bottom, top = padded_range(lowest, highest)
        self.set_ylimits(bottom, top)

    def _draw_markers(self, points: Points, style: CurveStyle) -> None:
        max_markers = max(1, self.size.width // _COLUMNS_PER_MARKER)
        stride = 1 + len(points.x) // max_markers
        # Counting from the end gives the newest point a marker.
        self.scatter(points.x[::-stride], points.mean[::-stride], style.marker, style.colour)


class _Ticks(AxisFormatter):
    """Places round ticks with short labels. On a logarithmic axis, positions are the logarithms of the values."""

    def __init__(self, max_intervals: int, *, is_log: bool = False, min_step: float = 0) -> None:
        self._max_intervals = max_intervals
        self._is_log = is_log
        self._min_step = min_step

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        if self._is_log:
            return self._log_ticks(min_, max_)
        return round_ticks(min_, max_, self._max_intervals, self._min_step)

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [_short_number(10**tick if self._is_log else tick) for tick in ticks]

    def _log_ticks(self, low: float, high: float) -> list[float]:
        decades = round_ticks(low - 1, high, self._max_intervals, min_step=1)
        has_room_within_decades = high - low < self._max_intervals / 3
        offsets = np.log10([1, 2, 5] if has_room_within_decades else [1])
        ticks: list[float] = [tick for decade in decades for tick in (decade + offsets).tolist() if low <= tick <= high]
        if len(ticks) < 2:  # The range is so narrow that linear ticks serve better.
            ticks = np.log10(round_ticks(10**low, 10**high, self._max_intervals)).tolist()
        return ticks


def _short_number(value: float) -> str:
    text = f"{value:.5g}"
    for scale, suffix in ((1e3, "k"), (1e6, "M")):
        if 1 <= abs(value) / scale < 1e3:
            text = f"{value / scale:.5g}{suffix}"
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{value:.1e}"


def _log10(points: Points) -> Points:
    """Return the logarithms of the points whose mean is positive. The mean stands in for a low that is not."""
    kept = points.mean > 0
    low = np.where(points.low > 0, points.low, points.mean)
    return Points(points.x[kept], np.log10(points.mean[kept]), np.log10(low[kept]), np.log10(points.high[kept]))
