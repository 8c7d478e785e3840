"""The small loss chart of a notebook's live output, as SVG. Its colours suit light and dark themes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.history import History
from fitkit.render.thinning import means, spikes
from fitkit.render.ticks import padded, round_numbers, suits_a_log_scale

WIDTH, HEIGHT = 420, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, WIDTH - 20, 24, HEIGHT - 34
_TRAIN, _VALID, _GREY = "#2b8cde", "#f0800f", "#888"
_MOST_POINTS = 150


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = _GREY) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _line(xs: Sequence[Any], ys: Sequence[Any], colour: str, style: str = 'stroke-width="2"') -> str:
    points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if math.isfinite(y)]
    return f'<polyline points="{" ".join(points * (1 + (len(points) == 1)))}" stroke="{colour}" {style}/>'


def loss_chart(history: History, steps_per_epoch: int, span: tuple[int, int], best_epoch: int | None) -> str:
    """The steps' losses, averaged in stretches, and each epoch's validation loss, between the epochs in `span`."""
    places, losses = means(history.steps["loss"], _MOST_POINTS)
    series = {_TRAIN: (span[0] + (places + 1) / steps_per_epoch, losses)}
    if "val_loss" in history:
        kept = spikes(valid := np.array(history["val_loss"]), _MOST_POINTS)
        series[_VALID] = np.array(history.epochs)[kept], valid[kept]
    values = np.concatenate([ys for _, ys in series.values()]).astype(float)
    if not (values := values[np.isfinite(values)]).size:
        return ""
    is_log = suits_a_log_scale(values)
    low, high = padded(*(math.log10(value) if is_log else value for value in (values.min(), values.max())))

    def across(epochs: object) -> np.ndarray:
        return _LEFT + (np.asarray(epochs) - span[0]) / (span[1] - span[0]) * (_RIGHT - _LEFT)

    def up(heights: object) -> np.ndarray:
        return _BOTTOM - (np.asarray(heights) - low) / (high - low) * (_BOTTOM - _TOP)

    parts = [_text((_LEFT + _RIGHT) / 2, HEIGHT - 4, "epoch"), _text(_LEFT, 14, "loss", "start", _TRAIN)]
    for tick in round_numbers(low, high, least_step=is_log):
        parts.append(_line([_LEFT, _RIGHT], [up(tick)] * 2, _GREY, 'opacity=".25"'))
        parts.append(_text(_LEFT - 6, float(up(tick)) + 4, f"{10**tick if is_log else tick:.4g}", "end"))
    parts += [_text(float(across(tick)), _BOTTOM + 15, f"{tick:.0f}") for tick in round_numbers(*span, least_step=1)]
    if _VALID in series:
        parts.append(_text(_LEFT + 36, 14, "val_loss", "start", _VALID))
    if best_epoch is not None:
        parts.append(_line([across(best_epoch)] * 2, [_TOP, _BOTTOM], _GREY, 'stroke-dasharray="3"'))
        parts.append(_text(_RIGHT, 14, f"best: epoch {best_epoch}", "end"))
    for colour, (xs, ys) in series.items():
        width = 'stroke-width="6"' if len(xs) == 1 else 'stroke-width="2"'
        parts.append(_line(across(xs).tolist(), up(np.log10(ys) if is_log else ys).tolist(), colour, width))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'font-size="11" fill="none" stroke-linecap="round" stroke-linejoin="round">{"".join(parts)}</svg>'
    )
