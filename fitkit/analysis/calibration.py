"""Whether a classifier's probabilities can be taken at their word, and the temperature that mends them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.analysis.prediction_data import PredictionData
from fitkit.base import tasks
from fitkit.base.arguments import whole_number
from fitkit.errors import warn

_COLDEST, _HOTTEST = 1e-3, 1e3


class Reliability(NamedTuple):
    """For each bin that is not empty: the mean probability, how often it came true, and the share of cases."""

    claimed: np.ndarray
    observed: np.ndarray
    shares: np.ndarray

    @property
    def error(self) -> float:
        return float(self.shares @ abs(self.claimed - self.observed))


def reliability(cases: Cases, bins: int) -> Reliability:
    """Of the likeliest class; with one logit a case, of its being positive."""
    preds, bins = cases.answers.preds, whole_number("bins", bins, most=100_000)
    if cases.answers.task == "multiclass":
        claims, truths = preds.max(-1).ravel(), preds.argmax(-1).ravel() == cases.actual
    else:
        claims, truths = preds.ravel(), cases.actual.ravel()
    weights = np.repeat(cases.weights, len(claims) // len(cases.weights))
    places = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], claims)
    mass, claimed, observed = (np.bincount(places, weights * values, bins) for values in (1, claims, truths))
    filled = mass > 0
    return Reliability(claimed[filled] / mass[filled], observed[filled] / mass[filled], mass[filled] / mass.sum())


def _logits_and_own(answers: PredictionData) -> tuple[np.ndarray, np.ndarray]:
    """A row of logits for each case, with its highest at 0, and the logit that the case's target picks."""
    logits, targets = np.maximum(answers.logits().astype(float), -1e30), answers.encoded("targets")
    if answers.task != "multiclass":
        chances = targets.reshape(-1).astype(float)
        logits, targets = np.stack([0 * chances, logits.ravel()], -1), np.stack([1 - chances, chances], -1)
    is_soft = targets.shape == logits.shape
    logits = (logits - logits.max(-1, keepdims=True)).reshape(-1, logits.shape[-1])
    if is_soft:
        return logits, (logits * targets.reshape(logits.shape)).sum(-1)
    return logits, logits[np.arange(len(logits)), targets.ravel().astype(int)]


def best_temperature(cases: Cases) -> float:
    """The cross-entropy is convex in 1 / temperature, so Newton's method within a shrinking bracket finds its low."""
    logits, own = _logits_and_own(cases.answers)
    weights = np.repeat(cases.weights, len(own) // len(cases.weights))
    low, high, sharpness = 1 / _HOTTEST, 1 / _COLDEST, 1.0
    if weights @ own == 0:  # No case is wrong, so sharper is always better.
        warn("These rows have no mistake, so they cannot tell a temperature, and it is 1. Calibrate on more rows.")
        return 1.0
    for _ in range(100):
        odds = np.exp(logits * sharpness)
        total = odds.sum(-1)
        odds *= logits
        mean, square = odds.sum(-1) / total, np.einsum("ij,ij->i", odds, logits) / total
        slope, bend = weights @ (mean - own), weights @ (square - mean**2)
        low, high = (low, sharpness) if slope > 0 else (sharpness, high)
        guess = sharpness - slope / bend if bend > 0 else math.nan
        guess = guess if low <= guess <= high else math.sqrt(low * high)
        if abs(guess - sharpness) < 1e-7 * sharpness:
            break
        sharpness = guess
    return float(1 / sharpness)


def tempered(answers: PredictionData, temperature: float) -> PredictionData:
    logits = answers.logits() / temperature
    scaled = replace(answers, outputs=logits, preds=tasks.probabilities(answers.task, logits), from_logits=True)
    if answers.losses is None or answers.targets is None or answers.loss_denominators is not None:
        return replace(scaled, losses=None, loss_denominators=None)
    rows, own = _logits_and_own(scaled)
    losses = (np.log(np.exp(rows).sum(-1)) - own).reshape(len(logits), -1).mean(1)
    return replace(scaled, losses=losses.astype(scaled.preds.dtype))
