"""Axes to draw on, and labels that Matplotlib shows literally."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fitkit.base.extras import import_optional
from fitkit.base.text import shortened

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# What a user may pass as `ax`. None asks for a new figure.
UserAxes: TypeAlias = "Axes | Sequence[Axes] | np.ndarray | None"

# Keyword arguments of a Matplotlib text.
TextStyle: TypeAlias = dict[str, Any]

# Without these, a user's name with dollar signs would be typeset as mathematics.
AS_TEXT: TextStyle = {"parse_math": False, "usetex": False}


def label(text: object, max_length: int = 24) -> str:
    """Return a user's name for something, made printable and short enough for a plot."""
    return shortened(text, max_length)


def panels(ax: UserAxes, count: int, size: tuple[float, float], columns: int = 3) -> np.ndarray:
    """Return a flat array of `count` axes: the user's own, or those of a new figure.

    Args:
        ax: The user's axes, or None to make a figure.
        count: The number of axes that the plot needs.
        size: The width and height of each new panel, in inches.
        columns: The largest number of new panels side by side.
    """
    pyplot = import_optional("matplotlib.pyplot", "plot")
    if ax is None:
        columns = min(columns, count)
        rows = math.ceil(count / columns)
        width, height = size
        _, grid = pyplot.subplots(rows, columns, figsize=(width * columns, height * rows), layout="constrained")
        axes = np.ravel(grid)
        for spare in axes[count:]:
            spare.remove()
    else:
        axes = np.asanyarray(ax).ravel()
    if len(axes) < count or not all(isinstance(item, pyplot.Axes) for item in axes):
        raise ValueError(
            f"This plot needs {count} matplotlib axes, but ax has {len(axes)} of type {type(axes[0]).__name__}. "
            f"Pass those of plt.subplots(1, {count}), or leave ax out."
        )
    return axes[:count]


def one_panel(ax: UserAxes, size: tuple[float, float] = (4.8, 4.2)) -> Axes:
    """Return the user's axes, or those of a new figure of `size` inches."""
    panel: Axes = panels(ax, 1, size)[0]
    return panel


def legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], location: str = "best") -> None:
    """Add a legend that shows every name literally."""
    # The names are set afterwards, because Matplotlib leaves out a label that begins with an underscore.
    style: TextStyle = {"fontsize": "small", "loc": location}
    box = ax.legend(handles, ["-"] * len(handles), **style)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **AS_TEXT)
