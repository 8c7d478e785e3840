"""The result of `lr_find`: the loss over a sweep of growing learning rates, and the learning rate that it suggests."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fitkit.errors import TrainingError
from fitkit.render.html import card
from fitkit.render.plots.training import plot_sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SMOOTHING_DECAY = 0.85
_INITIAL_STEPS = 5  # These steps set the level of the loss that divergence is measured against.
_MIN_STEPS = 8
_MIN_FALLING_STEPS = 3
_MAX_SLOPE_SPAN = 5


def smoothed(losses: np.ndarray) -> np.ndarray:
    """Return the bias-corrected exponential moving average of the losses, up to the step at which it diverges."""
    average = 0.0
    averages = []
    for count, loss in enumerate(losses.tolist(), 1):
        average = _SMOOTHING_DECAY * average + (1 - _SMOOTHING_DECAY) * loss
        averages.append(average / (1 - _SMOOTHING_DECAY**count))
        if _has_diverged(averages):
            break
    return np.array(averages)


def _has_diverged(losses: list[float]) -> bool:
    """Return whether the newest loss is far above both the lowest loss and the first ones."""
    if len(losses) <= _INITIAL_STEPS:
        return False
    lowest = min(losses)
    far_above_lowest = lowest + 3 * abs(lowest)
    far_above_start = 1.5 * max(losses[:_INITIAL_STEPS])
    return losses[-1] > max(far_above_lowest, far_above_start)


@dataclass(frozen=True, eq=False, repr=False)
class RateSweep:
    """The losses of a learning rate sweep, and three learning rates read from them. `Trainer.lr_find` returns it.

    Attributes:
        lrs: The learning rate of each step.
        losses: The smoothed loss of each step.
        suggestion: A learning rate to train with. On a log scale it is halfway between `steepest` and a third of the
            learning rate with the lowest loss.
        steepest: The learning rate at which the loss fell fastest.
        minimum: A tenth of the learning rate with the lowest loss.
    """

    lrs: np.ndarray
    losses: np.ndarray
    suggestion: float
    steepest: float
    minimum: float

    @classmethod
    def of(cls, lrs: np.ndarray, raw_losses: np.ndarray) -> "RateSweep":
        """Smooth the losses and choose the learning rates. Raise a TrainingError if the loss never fell.

        Args:
            lrs: The learning rate of each step.
            raw_losses: The loss of each step's batch.
        """
        losses = smoothed(raw_losses)
        if len(losses) < _MIN_STEPS:
            raise _loss_did_not_fall(len(losses))
        first = len(losses) // 10  # The first averages say more about their few batches than about the learning rate.
        lowest = first + int(losses[first:].argmin())
        if lowest - first < _MIN_FALLING_STEPS:
            raise _loss_did_not_fall(len(losses))

        span = min(_MAX_SLOPE_SPAN, lowest - first)
        descent = losses[first : lowest + 1]
        drops = descent[:-span] - descent[span:]
        steepest = first + int(drops.argmax()) + span // 2
        return cls(
            lrs=lrs[: len(losses)],
            losses=losses,
            suggestion=float(np.sqrt(lrs[steepest] * lrs[lowest] / 3)),
            steepest=float(lrs[steepest]),
            minimum=float(lrs[lowest] / 10),
        )

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the loss against the learning rate, with a mark at each of the three, and return the axes.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        return plot_sweep(ax, self.lrs, self.losses, self._chosen_lrs())

    def _chosen_lrs(self) -> dict[str, float]:
        return {"suggestion": self.suggestion, "steepest": self.steepest, "minimum": self.minimum}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={lr:.2g}" for name, lr in self._chosen_lrs().items())
        return f"RateSweep({fields})"

    def _repr_html_(self) -> str:
        return card("RateSweep", " · ".join(f"{name} {lr:.2g}" for name, lr in self._chosen_lrs().items()))


def _loss_did_not_fall(steps: int) -> TrainingError:
    return TrainingError(
        f"The loss did not fall during the sweep, which lasted {steps} steps. Begin at a lower rate; or "
        "the model is trained already, or cannot learn from this data."
    )
