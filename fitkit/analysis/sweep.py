"""The loss over a sweep of rates, and the rate that it suggests."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fitkit.errors import TrainingError
from fitkit.render.html import card
from fitkit.render.plots.training import plot_sweep

_SMOOTHING = 0.85


def smoothed(losses: np.ndarray) -> np.ndarray:
    """An exponential mean, cut off after the step at which it has grown far beyond its start and its low."""
    total, means = 0.0, []
    for count, loss in enumerate(losses.tolist(), 1):
        total = _SMOOTHING * total + (1 - _SMOOTHING) * loss
        means.append(total / (1 - _SMOOTHING**count))
        lowest = min(means)
        if count > 5 and means[-1] > max(lowest + 3 * abs(lowest), 1.5 * max(means[:5])):
            break
    return np.array(means)


@dataclass(frozen=True, eq=False, repr=False)
class RateSweep:
    """`losses` are smoothed. `suggestion` lies in the valley, halfway down the slope between `steepest` and the low.

    `minimum` is a tenth of the rate with the lowest loss.
    """

    lrs: np.ndarray
    losses: np.ndarray
    suggestion: float
    steepest: float
    minimum: float

    @classmethod
    def of(cls, lrs: np.ndarray, raw_losses: np.ndarray) -> "RateSweep":
        losses = smoothed(raw_losses)
        skipped = len(losses) // 10  # The first means are of a few batches, and say more about those than the rate.
        if len(losses) < 8 or (lowest := skipped + int(losses[skipped:].argmin())) < skipped + 3:
            raise TrainingError(
                f"The loss did not fall during the sweep, which lasted {len(losses)} steps. Begin at a lower rate; or "
                "the model is trained already, or cannot learn from this data."
            )
        span = max(1, min(5, lowest - skipped))
        drops = losses[skipped : lowest + 1 - span] - losses[skipped + span : lowest + 1]
        steepest = skipped + int(drops.argmax()) + span // 2
        rates = (float(np.sqrt(lrs[steepest] * lrs[lowest] / 3)), float(lrs[steepest]), float(lrs[lowest] / 10))
        return cls(lrs[: len(losses)], losses, *rates)

    def _marks(self) -> dict[str, float]:
        return {"suggestion": self.suggestion, "steepest": self.steepest, "minimum": self.minimum}

    def plot(self, *, ax: Any = None) -> Any:
        return plot_sweep(ax, self.lrs, self.losses, self._marks())

    def __repr__(self) -> str:
        return f"RateSweep({', '.join(f'{name}={rate:.2g}' for name, rate in self._marks().items())})"

    def _repr_html_(self) -> str:
        return card("RateSweep", " · ".join(f"{name} {rate:.2g}" for name, rate in self._marks().items()))
