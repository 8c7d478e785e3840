"""The plot of one forecast, after the past that it was made from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fitkit.render.plots.canvas import AS_TEXT, TextStyle, UserAxes, label, legend, one_panel

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_MAX_STEPS_WITH_MARKERS = 16
_BAND_OPACITY = 0.22


def plot_forecast(
    ax: UserAxes,
    past: np.ndarray,
    truth: np.ndarray | None,
    forecast: np.ndarray,
    by_quantile: Mapping[float, np.ndarray],
    *,
    title: str,
    name: str,
) -> Axes:
    """Draw the past up to step 0 and the rest after it, with a band between each pair of opposite quantiles."""
    panel = one_panel(ax, (8, 3.2))
    ahead = np.arange(1, len(forecast) + 1)
    style: TextStyle = {"marker": "o", "markersize": 3} if len(ahead) <= _MAX_STEPS_WITH_MARKERS else {}
    drawn: dict[str, Artist] = {}
    (drawn["past"],) = panel.plot(np.arange(1 - len(past), 1), past, color="grey", linewidth=1.2)
    if truth is not None:
        panel.plot([0, 1], [past[-1], truth[0]], color="grey", linewidth=1.2)
        (drawn["truth"],) = panel.plot(ahead, truth, color="C1", linewidth=1.2, **style)
    (drawn["forecast"],) = panel.plot(ahead, forecast, color="C0", **style)

    levels = list(by_quantile)
    band_steps = ahead if len(ahead) > 1 else [0.7, 1.3]  # A band over a single step would have no width.
    for depth in range(len(levels) // 2):
        low, high = levels[depth], levels[-1 - depth]
        # The bands lie on top of each other. Each is a little darker too, so that the legend tells them apart.
        opacity = min(1, _BAND_OPACITY * (1 + depth / 2))
        drawn[f"{low * 100:g}% to {high * 100:g}%"] = panel.fill_between(
            band_steps, by_quantile[low], by_quantile[high], color="C0", alpha=opacity, linewidth=0
        )

    panel.axvline(0, color="grey", linestyle=":", linewidth=1)
    panel.set_xlabel("steps ahead")
    panel.locator_params(axis="x", integer=True)
    panel.set_ylabel(label(name), **AS_TEXT)
    panel.set_title(label(title, 60), fontsize="medium", **AS_TEXT)
    legend(panel, list(drawn.values()), list(drawn))
    return panel
