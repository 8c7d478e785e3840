"""Plots of a regression's predictions, and of the importance of the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fitkit.render.plots.canvas import AS_TEXT, UserAxes, label, one_panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DOTS = 5000


def plot_predicted(ax: UserAxes, actual: np.ndarray, predicted: np.ndarray) -> Axes:
    """Draw the predicted values against the actual ones, with the diagonal on which they agree."""
    panel = one_panel(ax)
    _draw_points(panel, actual, predicted)
    left, right = panel.get_xlim()
    bottom, top = panel.get_ylim()
    limits = (min(left, bottom), max(right, top))
    panel.plot(limits, limits, color="grey", linestyle=":", linewidth=1)
    panel.set(xlabel="actual", ylabel="predicted", xlim=limits, ylim=limits)
    return panel


def plot_residuals(ax: UserAxes, actual: np.ndarray, predicted: np.ndarray) -> Axes:
    """Draw the residuals against the predicted values."""
    panel = one_panel(ax)
    _draw_points(panel, predicted, actual - predicted)
    panel.axhline(0, color="grey", linestyle=":", linewidth=1)
    panel.set(xlabel="predicted", ylabel="actual - predicted")
    return panel


def _draw_points(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw the finite points as dots, or as a density if there are too many to tell apart."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    if is_finite.sum() > _MAX_DOTS:
        cells = ax.hexbin(x[is_finite], y[is_finite], gridsize=70, mincnt=1, bins="log", linewidths=0)
        ax.figure.colorbar(cells, ax=ax, label="rows")
    else:
        ax.scatter(x[is_finite], y[is_finite], s=14, alpha=0.6, linewidths=0)


def plot_bars(
    ax: UserAxes, names: Sequence[object], values: Sequence[float], spreads: Sequence[float], title: str
) -> Axes:
    """Draw a horizontal bar for each name, the first at the top, with `spreads` as error bars."""
    panel = one_panel(ax, (5.2, 1 + 0.25 * len(names)))
    positions = range(len(names))
    panel.barh(positions, values, xerr=spreads, ecolor="grey")
    panel.set_yticks(positions, [label(name) for name in names], **AS_TEXT)
    panel.set_xlabel(label(title, 60), **AS_TEXT)
    panel.invert_yaxis()
    return panel
