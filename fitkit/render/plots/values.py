"""Plots of a regression's answers, and of what inputs matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.render.plots.canvas import AS_TEXT, label, one_panel

_MOST_DOTS = 5000


def _cloud(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    finite = np.isfinite(x) & np.isfinite(y)
    if finite.sum() > _MOST_DOTS:
        cells = ax.hexbin(x[finite], y[finite], gridsize=70, mincnt=1, bins="log", linewidths=0)
        ax.figure.colorbar(cells, ax=ax, label="rows")
    else:
        ax.scatter(x[finite], y[finite], s=14, alpha=0.6, linewidths=0)


def plot_predicted(ax: Any, actual: np.ndarray, predicted: np.ndarray) -> Any:
    ax = one_panel(ax)
    _cloud(ax, actual, predicted)
    ends = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot(ends, ends, color="grey", linestyle=":", linewidth=1)
    ax.set(xlabel="actual", ylabel="predicted", xlim=ends, ylim=ends)
    return ax


def plot_residuals(ax: Any, actual: np.ndarray, predicted: np.ndarray) -> Any:
    ax = one_panel(ax)
    _cloud(ax, predicted, actual - predicted)
    ax.axhline(0, color="grey", linestyle=":", linewidth=1)
    ax.set(xlabel="predicted", ylabel="actual - predicted")
    return ax


def plot_bars(ax: Any, names: Sequence[object], values: Sequence[float], spreads: Sequence[float], title: str) -> Any:
    ax = one_panel(ax, (5.2, 1 + 0.25 * len(names)))
    ax.barh(range(len(names)), values, xerr=spreads, ecolor="grey")
    ax.set_yticks(range(len(names)), [label(name) for name in names], **AS_TEXT)
    ax.set_xlabel(label(title, 60), **AS_TEXT)
    ax.invert_yaxis()
    return ax
