"""Metrics of predicted classes."""

import jax
import jax.numpy as jnp

from fitkit.metrics.base import Batch, RowMean


def predicted_and_actual(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Class numbers for a multiclass task, else booleans; both in one shape."""
    outputs, targets = batch.outputs, batch.targets
    if batch.task != "multiclass":
        return outputs > 0, targets.reshape(outputs.shape) > 0.5
    actual = targets.argmax(-1) if targets.shape == outputs.shape else targets.reshape(outputs.shape[:-1])
    return outputs.argmax(-1), actual.astype(jnp.int32)


class Accuracy(RowMean):
    """The share of right answers. A multi-label row is right only if all its labels are."""

    name, higher_is_better, needs_classes = "accuracy", True, True

    def rows(self, batch: Batch) -> jax.Array:
        predicted, actual = predicted_and_actual(batch)
        return (predicted == actual).all(-1) if batch.task == "multilabel" else predicted == actual
