"""Classification metrics that are a mean over the rows."""

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.arguments import whole_number
from fitkit.losses.classification import cross_entropy
from fitkit.losses.sums import as_float
from fitkit.metrics.base import Batch, ClassMetric, RowMean, Totals, class_traits, given_predictions


def predicted_and_actual(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Return the predicted and the actual answers in one shape: class numbers if multiclass, and otherwise booleans."""
    outputs = batch.outputs
    targets = batch.targets
    given = given_predictions(batch)
    if batch.task != "multiclass":
        scores = outputs if given is None else given.reshape(outputs.shape)
        return scores > 0, targets.reshape(outputs.shape) > 0.5
    is_one_hot = targets.shape == outputs.shape
    actual = targets.argmax(-1) if is_one_hot else targets.reshape(outputs.shape[:-1])
    predicted = outputs.argmax(-1) if given is None else given.reshape(actual.shape)
    return predicted, actual.astype(jnp.int32)


class Accuracy(RowMean, ClassMetric):
    """The share of answers that are right. A row with several labels is right only if all of them are.

    Args:
        name: The score's name. The default is "accuracy".
    """

    name = "accuracy"

    def rows(self, batch: Batch) -> jax.Array:
        predicted, actual = predicted_and_actual(batch)
        is_right = predicted == actual
        return is_right.all(-1) if batch.task == "multilabel" else is_right


class Hamming(RowMean, ClassMetric):
    """The share of labels that are wrong, as scikit-learn's `hamming_loss` gives it.

    Args:
        name: The score's name. The default is "hamming".
    """

    name = "hamming"
    higher_is_better = False

    def rows(self, batch: Batch) -> jax.Array:
        predicted, actual = predicted_and_actual(batch)
        return jnp.not_equal(predicted, actual)


class TopK(RowMean, ClassMetric):
    """The share of rows whose class is among the `k` highest outputs.

    As in scikit-learn, a tie goes to the later class.

    Args:
        k: How many of the highest outputs count as an answer.
        name: The score's name. The default is "top_" followed by `k`.

    >>> TopK(3)
    TopK(name='top_3')
    """

    _fitkit_traits = class_traits("multiclass")

    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        self.k = whole_number("k", k)
        super().__init__(name=name or f"top_{k}")

    def rows(self, batch: Batch) -> jax.Array:
        logits = batch.outputs
        _, actual = predicted_and_actual(batch)
        actual = actual[..., None]
        actual_logit = jnp.take_along_axis(logits, actual, -1)
        is_higher = logits > actual_logit
        wins_tie = (logits == actual_logit) & (jnp.arange(logits.shape[-1]) > actual)
        num_ahead = (is_higher | wins_tie).sum(-1)
        # No class compares as higher than NaN, which would otherwise rank first.
        return (num_ahead < self.k) & ~jnp.isnan(actual_logit[..., 0])


class Perplexity(RowMean, ClassMetric):
    """The exponential of the mean cross-entropy over all positions.

    Args:
        name: The score's name. The default is "perplexity".
    """

    name = "perplexity"
    higher_is_better = False
    format = ".2f"
    _fitkit_traits = class_traits("multiclass")

    def rows(self, batch: Batch) -> jax.Array:
        return cross_entropy(as_float(batch.outputs), batch.targets)

    def compute(self, totals: Totals) -> float:
        return float(np.exp(super().compute(totals)))
