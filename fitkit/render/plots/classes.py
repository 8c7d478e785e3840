"""Plots of a classifier's predictions: the confusion matrix, ROC and precision-recall curves, and reliability."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fitkit.render.plots.canvas import AS_TEXT, TextStyle, UserAxes, label, legend, one_panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CLASSES_WITH_NUMBERS = 20
_MAX_CLASSES_WITH_ZEROS = 4
_MAX_NAMED_CURVES = 10
_NUM_WORST_CURVES = 5
_POINTS_PER_INCH = 72
_MIN_POINTS_PER_LABEL = 6
_GRID_CELLS = 2000  # Finer than the pixels of a plot.


class Curve(NamedTuple):
    """The ROC or precision-recall curve of one class, and the area under it."""

    name: object
    x: np.ndarray
    y: np.ndarray
    area: float


def plot_confusion(ax: UserAxes, matrix: np.ndarray, names: Sequence[object]) -> Axes:
    """Draw a confusion matrix: with a number in each cell for a few classes, and with a colour bar for many."""
    num_classes = len(names)
    cells = np.ma.masked_where(~(matrix > 0), matrix)
    if num_classes <= _MAX_CLASSES_WITH_NUMBERS:
        side = min(3.2 + 0.32 * num_classes, 8.5)
        panel = one_panel(ax, (side, side))
        panel.imshow(cells, cmap="Blues", interpolation="nearest", vmin=0)
        side_in_points = _side_in_points(panel, share=0.8)
        _label_classes(panel, names, side_in_points, {"rotation": 45, "ha": "right", "rotation_mode": "anchor"})
        _write_numbers(panel, matrix, cells.max(), side_in_points)
        panel.set_facecolor("white")
    else:
        side = min(7 + 0.05 * num_classes, 12)
        panel = one_panel(ax, (side + 1, side))
        # On a linear scale, the few mistakes would vanish beside the diagonal.
        image = panel.imshow(cells, cmap="Blues", interpolation="nearest", norm="log", vmin=cells.min() / 3)
        _label_classes(panel, names, _side_in_points(panel, share=0.95), {"rotation": 90})
        panel.figure.colorbar(image, ax=panel, shrink=0.6)
    return panel


def _side_in_points(ax: Axes, share: float) -> float:
    """Return a share of the shorter side of the axes, in the unit of font sizes."""
    return share * _POINTS_PER_INCH * min(ax.bbox.width, ax.bbox.height) / ax.figure.dpi


def _label_classes(ax: Axes, names: Sequence[object], side_in_points: float, rotation: TextStyle) -> None:
    """Name as many classes on both axes as there is room for. The x labels get `rotation` if they would overlap."""
    stride = math.ceil(len(names) * _MIN_POINTS_PER_LABEL / side_in_points)
    ticks = range(0, len(names), stride)
    labels = [label(names[tick]) for tick in ticks]
    font_size = min(10, side_in_points / len(ticks))
    fits_upright = max(map(len, labels)) * len(ticks) * font_size * 0.7 < side_in_points
    x_style = AS_TEXT if fits_upright else AS_TEXT | rotation
    ax.set_xticks(ticks, labels, fontsize=font_size, **x_style)
    ax.set_yticks(ticks, labels, fontsize=font_size, **AS_TEXT)
    ax.set(xlabel="predicted", ylabel="actual")


def _write_numbers(ax: Axes, matrix: np.ndarray, largest: float, side_in_points: float) -> None:
    """Write the value into each cell of a confusion matrix, in white where the cell is dark."""
    num_classes = len(matrix)
    texts = {}
    for cell, value in np.ndenumerate(matrix):
        if value > 0 or num_classes <= _MAX_CLASSES_WITH_ZEROS:
            is_whole = matrix.dtype.kind == "i" or value >= 100
            texts[cell] = f"{value:.0f}" if is_whole else f"{value:.2f}"
    font_size = min(12, 1.5 * side_in_points / num_classes / max(map(len, texts.values())))
    for (row, column), text in texts.items():
        colour = "white" if matrix[row, column] > 0.55 * largest else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=font_size)


def plot_curves(ax: UserAxes, curves: Sequence[Curve], *, is_roc: bool) -> Axes:
    """Draw the ROC or precision-recall curve of each class. Of many, only those with the smallest areas are named."""
    panel = one_panel(ax, (5.2, 4.6))
    named = curves
    if len(curves) > _MAX_NAMED_CURVES:
        named = sorted(curves, key=lambda curve: curve.area)[:_NUM_WORST_CURVES]
    unnamed = [curve for curve in curves if not any(curve is other for other in named)]

    draw_style = "default" if is_roc else "steps-pre"
    for curve in unnamed:
        x, y = _visible_points(curve)
        panel.plot(x, y, color="grey", alpha=0.25, linewidth=0.6, drawstyle=draw_style)
    lines = []
    for curve in named:
        x, y = _visible_points(curve)
        lines += panel.plot(x, y, drawstyle=draw_style)

    if is_roc:
        _draw_diagonal(panel)
        panel.set(xlabel="false positive rate", ylabel="true positive rate")
    else:
        panel.set(xlabel="recall", ylabel="precision")
    area_name = "AUROC" if is_roc else "average precision"
    if len(curves) > 1:
        area_name = f"mean {area_name}"
    mean_area = np.mean([curve.area for curve in curves])
    panel.set(title=f"{area_name} {mean_area:.3f}", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    entries = [f"{label(curve.name)}  {curve.area:.3f}" for curve in named]
    legend(panel, lines, entries, "lower right" if is_roc else "lower left")
    return panel


def _visible_points(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Return only the points at which the curve enters or leaves a cell of a fine grid."""
    moves_across = np.diff(np.round(curve.x * _GRID_CELLS)) != 0
    moves_up = np.diff(np.round(curve.y * _GRID_CELLS)) != 0
    moves = moves_across | moves_up
    kept = np.append(True, moves) | np.append(moves, True)
    return curve.x[kept], curve.y[kept]


def plot_reliability(ax: UserAxes, claimed: np.ndarray, observed: np.ndarray, shares: np.ndarray, error: float) -> Axes:
    """Draw a reliability diagram, with a dot for each bin of predicted probability.

    Args:
        ax: The user's axes, or None to make a figure.
        claimed: The mean predicted probability of each bin.
        observed: How often the predictions of each bin came true.
        shares: The share of all rows that each bin holds, which sets the area of its dot.
        error: The calibration error, for the title.
    """
    panel = one_panel(ax)
    _draw_diagonal(panel)
    dots = panel.scatter(claimed, observed, s=6 + 800 * shares, alpha=0.7)
    panel.set(xlabel="predicted probability", ylabel="observed frequency", title=f"calibration error {error:.3f}")
    legend(panel, [dots], ["area: share of the rows"], "lower right")
    return panel


def _draw_diagonal(ax: Axes) -> None:
    ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
