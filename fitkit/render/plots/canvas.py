"""Axes to draw on, and labels that stay text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fitkit.base.extras import optional
from fitkit.base.text import shortened

AS_TEXT = {"parse_math": False, "usetex": False}


def label(text: object, longest: int = 24) -> str:
    return shortened(text, longest)


def panels(ax: Any, count: int, size: tuple[float, float], columns: int = 3) -> np.ndarray:
    """The user's axes, or a new grid of them, each of `size` inches; flat, `count` long."""
    pyplot = optional("matplotlib.pyplot", "plot")
    if ax is None:
        columns = min(columns, count)
        lines = math.ceil(count / columns)
        _, ax = pyplot.subplots(lines, columns, figsize=(size[0] * columns, size[1] * lines), layout="constrained")
        for spare in np.ravel(ax)[count:]:
            spare.remove()
    axes = np.ravel(ax)
    if len(axes) < count or not all(isinstance(item, pyplot.Axes) for item in axes):
        raise ValueError(
            f"This plot needs {count} matplotlib axes, but ax has {len(axes)} of type {type(axes[0]).__name__}. "
            f"Pass those of plt.subplots(1, {count}), or leave ax out."
        )
    return axes[:count]


def one_panel(ax: Any, size: tuple[float, float] = (4.8, 4.2)) -> Any:
    return panels(ax, 1, size)[0]


def legend(ax: Any, handles: Sequence[Any], names: Sequence[str], place: str = "best") -> None:
    box = ax.legend(handles, ["-"] * len(handles), fontsize="small", loc=place)
    for text, name in zip(box.get_texts(), names, strict=True):  # Given directly, one like "_x" would be left out.
        text.set(text=name, **AS_TEXT)
