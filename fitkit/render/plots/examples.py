"""Plots of single rows of the inputs: images as images, series as lines, and features as bars."""

import math
from collections.abc import Sequence

import numpy as np

from fitkit.base.arguments import known_name
from fitkit.render.plots.canvas import AS_TEXT, UserAxes, label, panels

_MAX_BARS = 32
_ROW_RANKS_BY_KIND = {"image": (2, 3), "series": (1, 2), "bars": (0, 1)}


def plot_examples(
    ax: UserAxes, x: np.ndarray, titles: Sequence[str], kind: str | None, columns: Sequence[str] | None
) -> np.ndarray:
    """Draw each row of `x` in a panel of its own, and return the panels.

    Args:
        ax: The user's axes, one for each row, or None to make a figure.
        x: The rows to draw.
        titles: The title of each panel.
        kind: "image", "series" or "bars". If it is None, the shape of a row decides.
        columns: The names of the features, which label the bars.
    """
    row_shape = x.shape[1:]
    kind = known_name("kind", kind or _guess_kind(row_shape), tuple(_ROW_RANKS_BY_KIND))
    if len(row_shape) not in _ROW_RANKS_BY_KIND[kind]:
        raise ValueError(
            f"Rows of shape {row_shape} cannot be drawn as {kind}. Attach images (height, width[, channels]) or "
            "series (time[, channels]) with .with_x(x.reshape(...))."
        )
    panels_across = len(x) if len(x) <= 4 else min(6, math.ceil(math.sqrt(len(x))))
    panel_size = (2.0, 2.3) if kind == "image" else (3.0, 2.2)
    axes = panels(ax, len(x), panel_size, panels_across)

    x = x.astype(float)
    finite = x[np.isfinite(x)]
    for panel, row, title in zip(axes, x, titles, strict=True):
        if kind == "image":
            image = _as_image(row, low=finite.min(initial=0), high=finite.max(initial=0))
            panel.imshow(image, cmap="gray", vmin=0, vmax=1)
            panel.set_axis_off()
        elif kind == "series":
            panel.plot(row, linewidth=1)
        else:
            panel.bar(range(row.size), row.ravel())
            if columns and len(columns) == row.size:
                panel.set_xticks(range(row.size), [label(name, 12) for name in columns], rotation=90, **AS_TEXT)
        panel.tick_params(labelsize="x-small")
        panel.set_title(title, fontsize="small", **AS_TEXT)
    return axes


def _guess_kind(row_shape: tuple[int, ...]) -> str:
    if len(row_shape) <= 1:
        return "bars" if math.prod(row_shape) <= _MAX_BARS else "series"
    if len(row_shape) == 2:
        length, channels = row_shape
        if channels < 8 or length > 4 * channels:
            return "series"
    return "image"


def _as_image(row: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the row scaled from `low` and `high` to 0 and 1. Channels that are not RGB or RGBA are averaged."""
    scaled = (row - low) / (high - low or 1)
    if row.ndim == 3 and row.shape[-1] not in (3, 4):
        return scaled.mean(axis=-1)
    return scaled
