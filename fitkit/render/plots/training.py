"""A history's curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX
from fitkit.render.plots.canvas import AS_TEXT, label, legend, one_panel, panels
from fitkit.render.thinning import spikes
from fitkit.render.ticks import padded, suits_a_log_scale


def plot_history(
    ax: Any, names: Sequence[str], epochs: list[int], scores: Mapping[str, Any], rates: np.ndarray, best: int | None
) -> np.ndarray:
    axes = panels(ax, len(names), (3.8, 3.0), columns=2 if len(names) == 4 else 3)
    for panel, name in zip(axes, names, strict=True):
        if name == "lr":
            kept = spikes(rates, 2000)
            panel.plot(kept + 1, rates[kept], color="C2", marker="o" if len(kept) == 1 else None)
            panel.set(xlabel="step", title="learning rate")
        else:
            curves = {TRAIN: scores.get(name), VALID: scores.get(VALID_PREFIX + name)}
            _score(panel, name, epochs, curves, best)
        panel.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
        panel.grid(alpha=0.25)
    return axes


def _score(ax: Any, name: str, epochs: list[int], curves: Mapping[str, Any], best: int | None) -> None:
    handles = {}
    for colour, (split, values) in zip(("C0", "C1"), curves.items(), strict=True):
        if values is not None:
            has_value = ~np.isnan(values)
            xs, ys = np.array(epochs)[has_value], np.array(values)[has_value]
            handles[split] = ax.plot(xs, ys, color=colour, marker="." if len(xs) <= 30 else None)[0]
    if name == "loss" and suits_a_log_scale(np.concatenate([line.get_ydata() for line in handles.values()])):
        ax.set_yscale("log")
    if best is not None:
        handles[f"best epoch: {best}"] = ax.axvline(best, color="grey", linestyle="--", linewidth=1)
    ax.set_title(label(name, 36), **AS_TEXT)
    ax.set_xlabel("epoch")
    legend(ax, list(handles.values()), list(handles))


def plot_sweep(ax: Any, rates: np.ndarray, losses: np.ndarray, marks: Mapping[str, float]) -> Any:
    ax = one_panel(ax, (5.2, 3.6))
    ax.semilogx(rates, losses)
    for (name, rate), style in zip(marks.items(), ("C1o", "C2v", "C4s"), strict=True):
        ax.plot(rate, np.interp(np.log(rate), np.log(rates), losses), style, label=f"{name} {rate:.2g}")
    start, lowest = losses[: max(1, len(losses) // 3)].max(), losses.min()
    ax.set(xlabel="learning rate", ylabel="smoothed loss", ylim=padded(lowest, start + 0.3 * (start - lowest)))
    ax.legend(fontsize="small")
    return ax
