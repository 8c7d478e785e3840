"""Metrics of classes that are a mean over the rows."""

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import whole_number
from fitkit.losses.classification import cross_entropy
from fitkit.losses.sums import as_float
from fitkit.metrics.base import Batch, ClassMetric, RowMean, Totals, class_traits, given_predictions


def predicted_and_actual(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Class numbers for a multiclass task, else booleans; both in one shape."""
    outputs, targets, given = batch.outputs, batch.targets, given_predictions(batch)
    if batch.task != "multiclass":
        return (outputs if given is None else given.reshape(outputs.shape)) > 0, targets.reshape(outputs.shape) > 0.5
    actual = targets.argmax(-1) if targets.shape == outputs.shape else targets.reshape(outputs.shape[:-1])
    return outputs.argmax(-1) if given is None else given.reshape(actual.shape), actual.astype(jnp.int32)


class Accuracy(RowMean, ClassMetric):
    """The share of right answers. A multi-label row is right only if all its labels are."""

    name = "accuracy"

    def rows(self, batch: Batch) -> jax.Array:
        predicted, actual = predicted_and_actual(batch)
        return (predicted == actual).all(-1) if batch.task == "multilabel" else predicted == actual


class Hamming(RowMean, ClassMetric):
    """The share of labels that are wrong: scikit-learn's `hamming_loss`."""

    name, higher_is_better = "hamming", False

    def rows(self, batch: Batch) -> jax.Array:
        return jnp.not_equal(*predicted_and_actual(batch))


class TopK(RowMean, ClassMetric):
    """How often the class is among the `k` highest outputs. As in scikit-learn, a tie goes to the later class."""

    _fitkit_traits = class_traits("multiclass")

    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        self.k = whole_number("k", k)
        super().__init__(name=name or f"top_{k}")

    def rows(self, batch: Batch) -> jax.Array:
        outputs, actual = batch.outputs, predicted_and_actual(batch)[1][..., None]
        own = jnp.take_along_axis(outputs, actual, -1)
        ahead = (outputs > own) | ((outputs == own) & (jnp.arange(outputs.shape[-1]) > actual))
        return (ahead.sum(-1) < self.k) & ~jnp.isnan(own[..., 0])


class Perplexity(RowMean, ClassMetric):
    """The exponential of the mean cross-entropy of all positions."""

    name, higher_is_better, format = "perplexity", False, ".2f"
    _fitkit_traits = class_traits("multiclass")

    def rows(self, batch: Batch) -> jax.Array:
        return cross_entropy(as_float(batch.outputs), batch.targets)

    def compute(self, totals: Totals) -> float:
        return float(np.exp(super().compute(totals)))
