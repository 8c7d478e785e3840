"""The small loss chart of a notebook's live output, as SVG. Its colours suit light and dark themes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fitkit.render.axes import bucket_means, extreme_indices, padded_range, round_ticks, suits_log_scale

WIDTH = 420
HEIGHT = 240

# The edges of the plotting area, in pixels from the top left corner.
_LEFT = 52
_RIGHT = WIDTH - 20
_TOP = 24
_BOTTOM = HEIGHT - 34

_TRAIN_COLOUR = "#2b8cde"
_VALID_COLOUR = "#f0800f"
_GREY = "#888"
_MAX_POINTS = 150


class _Curve(NamedTuple):
    epochs: np.ndarray
    losses: np.ndarray
    colour: str


@dataclass(frozen=True)
class _Scales:
    """Maps epochs and heights to pixels. A height is a loss, or its logarithm if `is_log`."""

    epoch_range: tuple[int, int]
    height_range: tuple[float, float]
    is_log: bool

    @classmethod
    def covering(cls, epoch_range: tuple[int, int], losses: np.ndarray) -> "_Scales":
        is_log = suits_log_scale(losses)
        if is_log:
            height_range = padded_range(math.log10(losses.min()), math.log10(losses.max()))
        else:
            height_range = padded_range(losses.min(), losses.max())
        return cls(epoch_range, height_range, is_log)

    def x(self, epochs: ArrayLike) -> np.ndarray:
        first, last = self.epoch_range
        return _LEFT + (np.asarray(epochs) - first) / (last - first) * (_RIGHT - _LEFT)

    def y(self, heights: ArrayLike) -> np.ndarray:
        low, high = self.height_range
        return _BOTTOM - (np.asarray(heights) - low) / (high - low) * (_BOTTOM - _TOP)


def loss_chart(
    step_losses: np.ndarray,
    steps_per_epoch: int,
    epoch_range: tuple[int, int],
    *,
    validation: tuple[np.ndarray, np.ndarray] | None = None,
    best_epoch: int | None = None,
) -> str:
    """Return an SVG chart of the training and validation losses, or "" if none of them is finite.

    Args:
        step_losses: The training loss of each step. A long series is averaged in buckets.
        steps_per_epoch: The number of steps that make one unit of the x axis.
        epoch_range: The two ends of the x axis. The first step comes right after the left end.
        validation: The epochs and their validation losses, if there are any.
        best_epoch: The epoch to mark with a dashed line.
    """
    indices, mean_losses = bucket_means(step_losses, _MAX_POINTS)
    curves = [_Curve(epoch_range[0] + (indices + 1) / steps_per_epoch, mean_losses, _TRAIN_COLOUR)]
    if validation is not None:
        epochs, valid_losses = validation
        kept = extreme_indices(valid_losses, _MAX_POINTS)
        curves.append(_Curve(epochs[kept], valid_losses[kept], _VALID_COLOUR))

    losses = np.concatenate([curve.losses for curve in curves]).astype(float)
    finite_losses = losses[np.isfinite(losses)]
    if finite_losses.size == 0:
        return ""
    scales = _Scales.covering(epoch_range, finite_losses)

    elements = [
        _text((_LEFT + _RIGHT) / 2, HEIGHT - 4, "epoch"),
        _text(_LEFT, 14, "loss", anchor="start", colour=_TRAIN_COLOUR),
        *_grid(scales),
    ]
    if validation is not None:
        elements.append(_text(_LEFT + 36, 14, "val_loss", anchor="start", colour=_VALID_COLOUR))
    if best_epoch is not None:
        x = float(scales.x(best_epoch))
        elements.append(_polyline([x, x], [_TOP, _BOTTOM], _GREY, 'stroke-dasharray="3"'))
        elements.append(_text(_RIGHT, 14, f"best: epoch {best_epoch}", anchor="end"))
    elements += [_curve_line(curve, scales) for curve in curves]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'font-size="11" fill="none" stroke-linecap="round" stroke-linejoin="round">{"".join(elements)}</svg>'
    )


def _grid(scales: _Scales) -> list[str]:
    """Return the horizontal grid lines and the tick labels of both axes."""
    elements = []
    low, high = scales.height_range
    for height in round_ticks(low, high, min_step=1 if scales.is_log else 0):
        y = float(scales.y(height))
        loss = 10**height if scales.is_log else height
        elements.append(_polyline([_LEFT, _RIGHT], [y, y], _GREY, 'opacity=".25"'))
        elements.append(_text(_LEFT - 6, y + 4, f"{loss:.4g}", anchor="end"))
    first, last = scales.epoch_range
    for epoch in round_ticks(first, last, min_step=1):
        elements.append(_text(float(scales.x(epoch)), _BOTTOM + 15, f"{epoch:.0f}"))
    return elements


def _curve_line(curve: _Curve, scales: _Scales) -> str:
    heights = np.log10(curve.losses) if scales.is_log else curve.losses
    width = 6 if len(curve.epochs) == 1 else 2
    xs = scales.x(curve.epochs).tolist()
    ys = scales.y(heights).tolist()
    return _polyline(xs, ys, curve.colour, f'stroke-width="{width}"')


def _polyline(xs: list[float], ys: list[float], colour: str, style: str) -> str:
    points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if math.isfinite(y)]
    if len(points) == 1:
        points.append(points[0])  # A line needs two points. With round caps, one of no length is a dot.
    return f'<polyline points="{" ".join(points)}" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, *, anchor: str = "middle", colour: str = _GREY) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
