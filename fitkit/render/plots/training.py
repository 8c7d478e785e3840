"""Plots of training: the curves of a history, and a learning rate sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fitkit.base.scores import TRAIN, VALID, VALID_PREFIX
from fitkit.render.axes import extreme_indices, padded_range, suits_log_scale
from fitkit.render.plots.canvas import AS_TEXT, UserAxes, label, legend, one_panel, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LEARNING_RATE_POINTS = 2000
_MAX_MARKED_EPOCHS = 30


def plot_history(
    ax: UserAxes,
    names: Sequence[str],
    epochs: Sequence[int],
    scores: Mapping[str, ArrayLike],
    learning_rates: np.ndarray,
    best_epoch: int | None,
) -> np.ndarray:
    """Draw a panel for each of `names`, and return the panels.

    Args:
        ax: The user's axes, one for each name, or None to make a figure.
        names: The scores to draw, without the "val_" prefix. "lr" stands for the learning rate.
        epochs: The numbers of the epochs.
        scores: The value of each score in each epoch, keyed as in a history.
        learning_rates: The learning rate of each step.
        best_epoch: The epoch to mark with a dashed line.
    """
    axes = panels(ax, len(names), (3.8, 3.0), columns=2 if len(names) == 4 else 3)
    for panel, name in zip(axes, names, strict=True):
        if name == "lr":
            _draw_learning_rate(panel, learning_rates)
        else:
            _draw_score(panel, name, epochs, scores, best_epoch)
        panel.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
        panel.grid(alpha=0.25)
    return axes


def _draw_learning_rate(ax: Axes, learning_rates: np.ndarray) -> None:
    kept = extreme_indices(learning_rates, _MAX_LEARNING_RATE_POINTS)
    ax.plot(kept + 1, learning_rates[kept], color="C2", marker="o" if len(kept) == 1 else None)
    ax.set(xlabel="step", title="learning rate")


def _draw_score(
    ax: Axes, name: str, epochs: Sequence[int], scores: Mapping[str, ArrayLike], best_epoch: int | None
) -> None:
    lines = {}
    for split, key, colour in ((TRAIN, name, "C0"), (VALID, VALID_PREFIX + name, "C1")):
        if key in scores:
            values = np.array(scores[key])
            has_value = ~np.isnan(values)
            marker = "." if has_value.sum() <= _MAX_MARKED_EPOCHS else None
            lines[split] = ax.plot(np.array(epochs)[has_value], values[has_value], color=colour, marker=marker)[0]
    if name == "loss" and suits_log_scale(np.concatenate([line.get_ydata() for line in lines.values()])):
        ax.set_yscale("log")
    if best_epoch is not None:
        lines[f"best epoch: {best_epoch}"] = ax.axvline(best_epoch, color="grey", linestyle="--", linewidth=1)
    ax.set_title(label(name, 36), **AS_TEXT)
    ax.set_xlabel("epoch")
    legend(ax, list(lines.values()), list(lines))


def plot_sweep(ax: UserAxes, learning_rates: np.ndarray, losses: np.ndarray, marks: Mapping[str, float]) -> Axes:
    """Draw the loss against the learning rate. `marks` names the three learning rates to point out."""
    panel = one_panel(ax, (5.2, 3.6))
    panel.semilogx(learning_rates, losses)
    for (name, learning_rate), style in zip(marks.items(), ("C1o", "C2v", "C4s"), strict=True):
        loss = np.interp(np.log(learning_rate), np.log(learning_rates), losses)
        panel.plot(learning_rate, loss, style, label=f"{name} {learning_rate:.2g}")
    # The loss explodes at the end of a sweep, so the axis ends a little above where the loss began.
    early_loss = losses[: max(1, len(losses) // 3)].max()
    lowest_loss = losses.min()
    limits = padded_range(lowest_loss, early_loss + 0.3 * (early_loss - lowest_loss))
    panel.set(xlabel="learning rate", ylabel="smoothed loss", ylim=limits)
    panel.legend(fontsize="small")
    return panel
