"""The rate and momentum of each step of a fit, worked out on the host so that none needs a compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fitkit.arguments import number_within, positive_number
from fitkit.hostmath import vectorize

_STEPS_CHECKED_AHEAD = 100_000
_SMALLEST_RATE = float(np.finfo(np.float32).tiny)


class Schedule(Protocol):
    def values(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The rates at these steps, which count from 0 in each fit, and the momenta if it sets them."""

    def describe(self) -> dict[str, Any]:
        """What tells this schedule from another, as JSON."""


@dataclass(frozen=True)
class Constant:
    lr: float

    def values(self, steps: np.ndarray) -> tuple[np.ndarray, None]:
        return np.full(len(steps), self.lr), None

    def describe(self) -> dict[str, Any]:
        return {"schedule": "constant", "rate": self.lr}


class FromFunction:
    """An Optax schedule, or any function from the step to the rate."""

    def __init__(self, function: Callable[[Any], Any], total_steps: int | None) -> None:
        self._rates = vectorize(function)
        self._first_rates, _ = self.values(np.arange(min(total_steps or 1, _STEPS_CHECKED_AHEAD)))

    def describe(self) -> dict[str, Any]:
        rates = self._first_rates
        moment = np.mean(rates * np.linspace(0, 1, len(rates)))
        return {"schedule": f"from {rates[0]:.5g} to {rates[-1]:.5g}, mean {rates.mean():.5g}, moment {moment:.5g}"}

    def values(self, steps: np.ndarray) -> tuple[np.ndarray, None]:
        rates = self._rates(steps)
        if rates.shape != steps.shape:
            raise ValueError(f"The lr schedule gives shape {rates.shape[1:]} for a step, but it must give a number.")
        if (bad := ~((rates >= 0) & (rates <= np.finfo(np.float32).max))).any():
            raise ValueError(
                f"The lr schedule gives {rates[bad][0]} for the step count {steps[bad][0]}, but a rate must be "
                "finite and not negative. Make the schedule cover the whole fit."
            )
        return rates, None


@dataclass(frozen=True)
class OneCycle:
    """Half a cosine from max_lr/div up to max_lr, and another down to max_lr/div_final.

    >>> OneCycle.checked(100, 1, 0.25, 25, 1e5, None).values(np.array([0, 10, 25]))[0].round(6).tolist()
    [0.04, 0.371672, 1.0]
    """

    total_steps: int
    pct_start: float
    rates: tuple[float, ...]
    moms: tuple[float, ...] | None

    @classmethod
    def checked(cls, total_steps: int, max_lr: Any, pct_start: Any, div: Any, div_final: Any, moms: Any) -> "OneCycle":
        peak = positive_number("max_lr", max_lr)
        rates = (peak / positive_number("div", div), peak, peak / positive_number("div_final", div_final))
        if moms is not None:
            if not isinstance(moms, Sequence | np.ndarray) or len(moms) != 3:
                raise ValueError(f"moms is {moms!r}, but it must be three momenta: (start, peak, end).")
            moms = tuple(number_within("Each of moms", momentum, 0, 0.999999) for momentum in moms)
        return cls(total_steps, number_within("pct_start", pct_start, 0, 1), rates, moms)

    def values(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        position = steps / self.total_steps
        rising = position < self.pct_start
        length = np.where(rising, self.pct_start, 1 - self.pct_start)
        share = (1 - np.cos(np.pi * np.where(rising, position, position - self.pct_start) / length)) / 2

        def curve(start: float, peak: float, end: float) -> np.ndarray:
            return np.where(rising, start, peak) * (1 - share) + np.where(rising, peak, end) * share

        return np.maximum(curve(*self.rates), _SMALLEST_RATE), curve(*self.moms) if self.moms else None

    def describe(self) -> dict[str, Any]:
        return {"schedule": "one cycle", "rates": self.rates, "pct_start": self.pct_start, "moms": self.moms}


def known_length(purpose: str, total_steps: int | None) -> int:
    if total_steps is None:
        raise ValueError(
            f"{purpose} must know the number of steps, but the stream's length is unknown. Give it one, as in "
            "fk.Stream(batches, steps_per_epoch=100), or use fit with a constant rate or an Optax schedule."
        )
    return total_steps


def resolve_schedule(lr: Any, total_steps: int | None) -> Schedule:
    return FromFunction(lr, total_steps) if callable(lr) else Constant(positive_number("lr", lr))
