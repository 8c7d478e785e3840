"""The rate and momentum of each step of a fit, worked out on the host so that none needs a compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from fitkit.base.arguments import number_within, positive_number, whole_number
from fitkit.tracing.host_eval import vectorize

__all__ = ["flat_cosine", "warm_restarts"]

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
    if isinstance(lr, Sized):
        return replace(lr, total_steps=known_length(lr.name, total_steps))
    return FromFunction(lr, total_steps) if callable(lr) else Constant(positive_number("lr", lr))


@dataclass(frozen=True)
class Sweep:
    start: float
    end: float
    steps: int

    def values(self, steps: np.ndarray) -> tuple[np.ndarray, None]:
        return self.start * (self.end / self.start) ** (steps / (self.steps - 1)), None

    def describe(self) -> dict[str, Any]:
        return {"schedule": repr(self)}


@dataclass(frozen=True)
class Sized:
    """A rate for each share of a fit, from 0 to 1. The fit gives it its length."""

    name: str
    rate_at: Callable[[np.ndarray], np.ndarray]
    total_steps: int = 0

    def values(self, steps: np.ndarray) -> tuple[np.ndarray, None]:
        return np.maximum(self.rate_at(np.minimum(steps / self.total_steps, 1)), _SMALLEST_RATE), None

    def describe(self) -> dict[str, Any]:
        return {"schedule": self.name}

    def __repr__(self) -> str:
        return self.name


def _falling(high: float, low: float, share: np.ndarray) -> np.ndarray:
    return low + (high - low) * (1 + np.cos(np.pi * np.clip(share, 0, 1))) / 2


def flat_cosine(lr: float, *, pct_start: float = 0.75, min_lr: float = 0.0) -> Sized:
    """For `fit(lr=)`: `lr` for the share `pct_start` of the fit, then half a cosine down to `min_lr`."""
    lr, flat = positive_number("lr", lr), number_within("pct_start", pct_start, 0, 0.999999)
    low = number_within("min_lr", min_lr, 0, lr)
    name = f"flat_cosine({lr:g}, pct_start={flat:g}, min_lr={low:g})"
    return Sized(name, lambda share: _falling(lr, low, (share - flat) / (1 - flat)))


def warm_restarts(lr: float, cycles: int = 3, *, growth: float = 1.0, min_lr: float = 0.0) -> Sized:
    """For `fit(lr=)`: `cycles` half cosines from `lr` to `min_lr`, each `growth` times as long as the one before."""
    lr, cycles = positive_number("lr", lr), whole_number("cycles", cycles, most=10_000)
    low, growth = number_within("min_lr", min_lr, 0, lr), number_within("growth", growth, 1)
    lengths = growth ** (np.arange(cycles) - cycles + 1.0)
    edges = np.append(0, np.cumsum(lengths) / lengths.sum())

    def rate_at(share: np.ndarray) -> np.ndarray:
        cycle = np.searchsorted(edges[1:-1], share + 1e-12)
        return _falling(lr, low, (share - edges[cycle]) / np.diff(edges)[cycle])

    return Sized(f"warm_restarts({lr:g}, {cycles}, growth={growth:g}, min_lr={low:g})", rate_at)
