"""The small loss chart of a notebook's live output, as SVG. Its colours suit light and dark themes."""

import html
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fitkit.base.text import shortened
from fitkit.render.axes import bucket_means, extreme_indices, padded_range, round_ticks, suits_log_scale

WIDTH = 420
HEIGHT = 240

# The edges of the plotting area, in pixels from the top left corner.
_LEFT = 52
_RIGHT = WIDTH - 20
_TOP = 24
_BOTTOM = HEIGHT - 34

_TRAIN_COLOUR = "#2b8cde"
_VALID_COLOURS = ("#f0800f", "#2ca05a", "#d457c4", "#b39b00", "#e0524d", "#18a5a5")
_GREY = "#888"
_MAX_POINTS = 150
_MIN_POINTS = 30
_LEGEND_CHARACTERS = 54
_PIXELS_PER_CHARACTER = 6


class _Curve(NamedTuple):
    name: str
    positions: np.ndarray
    losses: np.ndarray
    colour: str


@dataclass(frozen=True)
class _Scales:
    """Maps positions and heights to pixels. A height is a loss, or its logarithm if `is_log`."""

    x_range: tuple[int, int]
    height_range: tuple[float, float]
    is_log: bool

    @classmethod
    def covering(cls, x_range: tuple[int, int], losses: np.ndarray) -> "_Scales":
        is_log = suits_log_scale(losses)
        if is_log:
            height_range = padded_range(math.log10(losses.min()), math.log10(losses.max()))
        else:
            height_range = padded_range(losses.min(), losses.max())
        return cls(x_range, height_range, is_log)

    def x(self, positions: ArrayLike) -> np.ndarray:
        first, last = self.x_range
        return _LEFT + (np.asarray(positions) - first) / (last - first) * (_RIGHT - _LEFT)

    def y(self, heights: ArrayLike) -> np.ndarray:
        low, high = self.height_range
        return _BOTTOM - (np.asarray(heights) - low) / (high - low) * (_BOTTOM - _TOP)


def loss_chart(
    step_losses: np.ndarray,
    steps_per_unit: int,
    x_range: tuple[int, int],
    *,
    unit: str = "epoch",
    validations: Mapping[str, tuple[np.ndarray, np.ndarray]] | None = None,
    best: int | None = None,
) -> str:
    """Return an SVG chart of the training and validation losses, or "" if none of them is finite.

    Args:
        step_losses: The training loss of each step. A long series is averaged in buckets.
        steps_per_unit: The number of steps that make one unit of the x axis.
        x_range: The two ends of the x axis. The first step comes right after the left end.
        unit: What the x axis counts: "epoch" or "step".
        validations: The positions and the values of each validation loss, by its name in the legend.
        best: The position to mark with a dashed line.
    """
    indices, mean_losses = bucket_means(step_losses, _MAX_POINTS)
    curves = [_Curve("loss", x_range[0] + (indices + 1) / steps_per_unit, mean_losses, _TRAIN_COLOUR)]
    validations = validations or {}
    for (name, (positions, values)), colour in zip(validations.items(), itertools.cycle(_VALID_COLOURS)):
        kept = extreme_indices(values, max(_MIN_POINTS, _MAX_POINTS // len(validations)))
        curves.append(_Curve(name, positions[kept], values[kept], colour))

    losses = np.concatenate([curve.losses for curve in curves]).astype(float)
    finite_losses = losses[np.isfinite(losses)]
    if finite_losses.size == 0:
        return ""
    scales = _Scales.covering(x_range, finite_losses)

    elements = [_text((_LEFT + _RIGHT) / 2, HEIGHT - 4, unit), *_legend(curves), *_grid(scales)]
    if best is not None:
        x = float(scales.x(best))
        elements.append(_polyline([x, x], [_TOP, _BOTTOM], _GREY, 'stroke-dasharray="3"'))
        elements.append(_text(_RIGHT, HEIGHT - 4, f"best: {unit} {best:,}", anchor="end"))
    elements += [_curve_line(curve, scales) for curve in curves]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'font-size="11" fill="none" stroke-linecap="round" stroke-linejoin="round">{"".join(elements)}</svg>'
    )


def _legend(curves: list[_Curve]) -> list[str]:
    """Return the name of each curve in its colour, shortened so that all fit on one line."""
    longest = max(4, _LEGEND_CHARACTERS // len(curves))
    elements = []
    x = _LEFT
    for curve in curves:
        name = shortened(curve.name, longest)
        elements.append(_text(x, 14, html.escape(name), anchor="start", colour=curve.colour))
        x += _PIXELS_PER_CHARACTER * (len(name) + 2)
    return elements


def _grid(scales: _Scales) -> list[str]:
    """Return the horizontal grid lines and the tick labels of both axes."""
    elements = []
    low, high = scales.height_range
    for height in round_ticks(low, high, min_step=1 if scales.is_log else 0):
        y = float(scales.y(height))
        loss = 10**height if scales.is_log else height
        elements.append(_polyline([_LEFT, _RIGHT], [y, y], _GREY, 'opacity=".25"'))
        elements.append(_text(_LEFT - 6, y + 4, f"{loss:.4g}", anchor="end"))
    first, last = scales.x_range
    for position in round_ticks(first, last, min_step=1):
        label = f"{position / 1000:.10g}k" if position and last >= 100_000 else f"{position:.0f}"
        elements.append(_text(float(scales.x(position)), _BOTTOM + 15, label))
    return elements


def _curve_line(curve: _Curve, scales: _Scales) -> str:
    heights = np.log10(curve.losses) if scales.is_log else curve.losses
    width = 6 if len(curve.positions) == 1 else 2
    xs = scales.x(curve.positions).tolist()
    ys = scales.y(heights).tolist()
    return _polyline(xs, ys, curve.colour, f'stroke-width="{width}"')


def _polyline(xs: list[float], ys: list[float], colour: str, style: str) -> str:
    points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if math.isfinite(y)]
    if len(points) == 1:
        points.append(points[0])  # A line needs two points. With round caps, one of no length is a dot.
    return f'<polyline points="{" ".join(points)}" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, *, anchor: str = "middle", colour: str = _GREY) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
