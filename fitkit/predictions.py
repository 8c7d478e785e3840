"""A model's answers for each row of a data set."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """NumPy arrays in the data's order.

    `outputs` is what the module returned. `preds` holds probabilities under a classification loss, else
    the outputs. `decoded` holds the user's own labels, or for regression the outputs in the targets' shape.
    `targets` and `losses` (per row, unweighted) are None without targets, and `x` without `with_x=True`.
    """

    outputs: np.ndarray
    preds: np.ndarray
    decoded: np.ndarray
    targets: np.ndarray | None = None
    losses: np.ndarray | None = None
    x: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        held = (f"{name}={value.shape}" for name, value in vars(self).items() if value is not None)
        return f"Predictions({', '.join(held)})"
