"""Plots of a classifier's answers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fitkit.render.plots.canvas import AS_TEXT, label, legend, one_panel

_MOST_CLASSES_WITH_NUMBERS = 20
_MOST_NAMED_CURVES = 10


class Curve(NamedTuple):
    name: object
    x: np.ndarray
    y: np.ndarray
    area: float


def plot_confusion(ax: Any, matrix: np.ndarray, names: Sequence[object]) -> Any:
    count, has_numbers = len(names), len(names) <= _MOST_CLASSES_WITH_NUMBERS
    side = min(3.2 + 0.32 * count, 8.5) if has_numbers else min(7 + 0.05 * count, 12)
    ax = one_panel(ax, (side + (not has_numbers), side))
    values = np.ma.masked_where(~(matrix > 0), matrix)
    # Without numbers, the few mistakes would vanish beside the diagonal on a linear scale.
    scale: dict[str, Any] = {"vmin": 0} if has_numbers else {"norm": "log", "vmin": values.min() / 3}
    image = ax.imshow(values, cmap="Blues", interpolation="nearest", **scale)
    points = (0.8 if has_numbers else 0.95) * 72 * min(ax.bbox.width, ax.bbox.height) / ax.figure.dpi
    places = np.arange(0, count, math.ceil(count * 6 / points))
    texts = [label(names[place]) for place in places]
    style = {"fontsize": min(10, points / len(places)), **AS_TEXT}
    turned = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if has_numbers else {"rotation": 90}
    fits = max(map(len, texts)) * len(places) * style["fontsize"] * 0.7 < points
    ax.set_xticks(places, texts, **style, **({} if fits else turned))
    ax.set_yticks(places, texts, **style)
    ax.set(xlabel="predicted", ylabel="actual")
    if not has_numbers:
        ax.figure.colorbar(image, ax=ax, shrink=0.6)
        return ax
    cells = {
        place: f"{value:.0f}" if matrix.dtype.kind == "i" or value >= 100 else f"{value:.2f}"
        for place, value in np.ndenumerate(matrix)
        if value > 0 or count <= 4
    }
    size = min(12, 1.5 * points / count / max(map(len, cells.values())))
    for (row, column), text in cells.items():
        colour = "white" if matrix[row, column] > 0.55 * values.max() else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)
    ax.set_facecolor("white")
    return ax


def _thinned(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Keep the points at which the curve enters another cell of a grid finer than the pixels."""
    moved = (np.diff(np.round(curve.x * 2000)) != 0) | (np.diff(np.round(curve.y * 2000)) != 0)
    kept = np.append(True, moved) | np.append(moved, True)
    return curve.x[kept], curve.y[kept]


def plot_curves(ax: Any, curves: Sequence[Curve], *, is_roc: bool) -> Any:
    """Of many classes, only those with the smallest areas are named."""
    ax, area = one_panel(ax, (5.2, 4.6)), "AUROC" if is_roc else "average precision"
    named = curves if len(curves) <= _MOST_NAMED_CURVES else sorted(curves, key=lambda curve: curve.area)[:5]
    style = "default" if is_roc else "steps-pre"
    for curve in curves:
        if not any(curve is other for other in named):
            ax.plot(*_thinned(curve), color="grey", alpha=0.25, linewidth=0.6, drawstyle=style)
    lines = [ax.plot(*_thinned(curve), drawstyle=style)[0] for curve in named]
    if is_roc:
        ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
    across, up = ("false positive rate", "true positive rate") if is_roc else ("recall", "precision")
    title = f"{'mean ' if len(curves) > 1 else ''}{area} {np.mean([curve.area for curve in curves]):.3f}"
    ax.set(xlabel=across, ylabel=up, title=title, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend(ax, lines, [f"{label(c.name)}  {c.area:.3f}" for c in named], "lower right" if is_roc else "lower left")
    return ax


def plot_reliability(ax: Any, claimed: np.ndarray, observed: np.ndarray, shares: np.ndarray, error: float) -> Any:
    ax = one_panel(ax)
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
    dots = ax.scatter(claimed, observed, s=6 + 800 * shares, alpha=0.7)
    ax.set(xlabel="predicted probability", ylabel="observed frequency", title=f"calibration error {error:.3f}")
    legend(ax, [dots], ["area: share of the rows"], "lower right")
    return ax
