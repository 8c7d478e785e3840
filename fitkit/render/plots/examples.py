"""Single rows of the inputs: images as images, series as lines, features as bars."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.base.arguments import known_name
from fitkit.render.plots.canvas import AS_TEXT, label, panels

_MOST_BARS = 32


def _kind_of(shape: tuple[int, ...]) -> str:
    if len(shape) <= 1:
        return "bars" if math.prod(shape) <= _MOST_BARS else "series"
    return "series" if len(shape) == 2 and (shape[1] < 8 or shape[0] > 4 * shape[1]) else "image"


def _picture(row: np.ndarray, low: float, high: float) -> np.ndarray:
    """Within 0 to 1. Channels that are not colours are averaged."""
    row = (row - low) / (high - low or 1)
    return row.mean(-1) if row.ndim == 3 and row.shape[-1] not in (3, 4) else row


def plot_examples(
    ax: Any, x: np.ndarray, titles: Sequence[str], kind: str | None, columns: Sequence[str] | None
) -> np.ndarray:
    kind = known_name("kind", kind or _kind_of(x.shape[1:]), ("image", "series", "bars"))
    if x.ndim - 1 not in {"image": (2, 3), "series": (1, 2), "bars": (0, 1)}[kind]:
        raise ValueError(
            f"Rows of shape {x.shape[1:]} cannot be drawn as {kind}. Attach images (height, width[, channels]) or "
            "series (time[, channels]) with .with_x(x.reshape(...))."
        )
    across = len(x) if len(x) <= 4 else min(6, math.ceil(math.sqrt(len(x))))
    axes = panels(ax, len(x), (2.0, 2.3) if kind == "image" else (3.0, 2.2), across)
    x = x.astype(float)
    finite = x[np.isfinite(x)]
    for panel, row, title in zip(axes, x, titles, strict=True):
        if kind == "image":
            panel.imshow(_picture(row, finite.min(initial=0), finite.max(initial=0)), cmap="gray", vmin=0, vmax=1)
            panel.set_axis_off()
        elif kind == "series":
            panel.plot(row, linewidth=1)
        else:
            panel.bar(range(row.size), row.ravel())
            if columns:
                panel.set_xticks(range(row.size), [label(name, 12) for name in columns], rotation=90, **AS_TEXT)
        panel.tick_params(labelsize="x-small")
        panel.set_title(title, fontsize="small", **AS_TEXT)
    return axes
