"""How well a classifier's probabilities match the observed frequencies, and temperature scaling to improve that."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fitkit.analysis.cases import Cases
from fitkit.analysis.prediction_data import PredictionData
from fitkit.base import tasks
from fitkit.base.arguments import whole_number
from fitkit.errors import warn

_MAX_BINS = 100_000
_MIN_TEMPERATURE = 1e-3
_MAX_TEMPERATURE = 1e3
_MAX_NEWTON_STEPS = 100
_RELATIVE_TOLERANCE = 1e-7
_MIN_LOGIT = -1e30  # It stands in for -inf, whose product with a probability of 0 would be NaN.


class Reliability(NamedTuple):
    """A reliability diagram. Each array has one entry for every bin that is not empty.

    Attributes:
        confidence: The mean predicted probability.
        frequency: How often the prediction came true.
        shares: The bin's share of all cases.
    """

    confidence: np.ndarray
    frequency: np.ndarray
    shares: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(self.shares @ abs(self.confidence - self.frequency))


def reliability(cases: Cases, bins: int) -> Reliability:
    """Bin the probability of the likeliest class, or for a binary or multilabel task that of the positive class."""
    bins = whole_number("bins", bins, most=_MAX_BINS)
    preds = cases.data.preds
    if cases.data.task == "multiclass":
        confidences = preds.max(-1).ravel()
        came_true = preds.argmax(-1).ravel() == cases.actual
    else:
        confidences = preds.ravel()
        came_true = cases.actual.ravel()
    weights = np.repeat(cases.weights, len(confidences) // len(cases.weights))

    inner_edges = np.linspace(0, 1, bins + 1)[1:-1]
    bin_of_case = np.searchsorted(inner_edges, confidences)
    bin_weights = np.bincount(bin_of_case, weights, bins)
    confidence_sums = np.bincount(bin_of_case, weights * confidences, bins)
    true_sums = np.bincount(bin_of_case, weights * came_true, bins)
    filled = bin_weights > 0
    return Reliability(
        confidence=confidence_sums[filled] / bin_weights[filled],
        frequency=true_sums[filled] / bin_weights[filled],
        shares=bin_weights[filled] / bin_weights.sum(),
    )


def best_temperature(cases: Cases) -> float:
    """Return the temperature with the lowest cross-entropy.

    The cross-entropy is convex in the scale, 1 / temperature. Newton's method finds its minimum, within a bracket that
    shrinks at each step. A step that would leave the bracket is replaced by bisection.
    """
    logits, target_logits = _logits_by_case(cases.data)
    weights = np.repeat(cases.weights, len(target_logits) // len(cases.weights))
    if weights @ target_logits == 0:  # No case is wrong, so a lower temperature is always better.
        warn("These rows have no mistake, so they cannot tell a temperature, and it is 1. Calibrate on more rows.")
        return 1.0

    low = 1 / _MAX_TEMPERATURE
    high = 1 / _MIN_TEMPERATURE
    scale = 1.0
    for _ in range(_MAX_NEWTON_STEPS):
        mean, variance = _moments_under_softmax(logits, scale)
        slope = weights @ (mean - target_logits)
        curvature = weights @ variance
        if slope > 0:
            high = scale
        else:
            low = scale
        next_scale = scale - slope / curvature if curvature > 0 else math.nan
        if not low <= next_scale <= high:
            next_scale = math.sqrt(low * high)
        if abs(next_scale - scale) < _RELATIVE_TOLERANCE * scale:
            break
        scale = next_scale
    return float(1 / scale)


def with_temperature(data: PredictionData, temperature: float) -> PredictionData:
    """Return the data with its logits divided by `temperature`.

    The losses become the new cross-entropies. They are dropped if there are no targets, or if the rows' losses do not
    count equally.
    """
    logits = data.logits() / temperature
    scaled = replace(data, outputs=logits, preds=tasks.probabilities(data.single_task, logits), from_logits=True)
    count_equally = data.loss_denominators is None and data.ignore_index is None
    if data.losses is None or data.targets is None or not count_equally:
        return replace(scaled, losses=None, loss_denominators=None)
    case_logits, target_logits = _logits_by_case(scaled)
    case_losses = np.log(np.exp(case_logits).sum(-1)) - target_logits
    row_losses = case_losses.reshape(data.num_rows, -1).mean(1)
    return replace(scaled, losses=row_losses.astype(scaled.preds.dtype))


def _logits_by_case(data: PredictionData) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of logits for each case, shifted so that its highest is 0, and the logit of each case's target."""
    logits = np.maximum(data.logits().astype(float), _MIN_LOGIT)
    targets = data.encoded("targets")
    if data.task != "multiclass":  # A sigmoid is a softmax over two classes, of which the first has the logit 0.
        positive = targets.reshape(-1).astype(float)
        logits = np.stack([np.zeros_like(positive), logits.ravel()], -1)
        targets = np.stack([1 - positive, positive], -1)
    are_soft_targets = targets.shape == logits.shape
    logits = logits - logits.max(-1, keepdims=True)
    logits = logits.reshape(-1, logits.shape[-1])
    if are_soft_targets:
        return logits, (logits * targets.reshape(logits.shape)).sum(-1)
    return logits, logits[np.arange(len(logits)), targets.ravel().astype(int)]


def _moments_under_softmax(logits: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of each row of logits, under the probabilities `softmax(scale * logits)`."""
    terms = np.exp(logits * scale)
    total = terms.sum(-1)
    terms *= logits  # In place, since the array can be large.
    mean = terms.sum(-1) / total
    mean_square = np.einsum("ij,ij->i", terms, logits) / total
    return mean, mean_square - mean**2
