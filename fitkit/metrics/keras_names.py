"""Keras's names for the metrics that mean the same here. As in Keras, a score goes by the name that was given."""

import math
from collections.abc import Callable
from functools import partial

import jax

from fitkit.metrics.base import Batch, ClassMetric, Metric, RowMean, Totals, class_traits
from fitkit.metrics.classification import Accuracy, TopK, predicted_and_actual
from fitkit.metrics.confusion import Precision, Recall
from fitkit.metrics.ranking import AUROC
from fitkit.metrics.regression import MAE, MSE, R2


class BinaryAccuracy(RowMean, ClassMetric):
    """The share of answers of yes or no that are right. Unlike in `Accuracy`, each label of a row counts by itself."""

    _fitkit_traits = class_traits("binary", "multilabel")

    def rows(self, batch: Batch) -> jax.Array:
        predicted, actual = predicted_and_actual(batch)
        return predicted == actual


class PooledRMSE(MSE):
    """The root of the mean squared error of all outputs together. `RMSE` is the mean of each output's root."""

    def compute(self, totals: Totals) -> float:
        return math.sqrt(super().compute(totals))


# Each key lists the names of one metric.
_CONSTRUCTORS: dict[str, Callable[..., Metric]] = {
    "acc categorical_accuracy CategoricalAccuracy sparse_categorical_accuracy SparseCategoricalAccuracy": Accuracy,
    "binary_accuracy BinaryAccuracy": BinaryAccuracy,
    "top_k_categorical_accuracy TopKCategoricalAccuracy": TopK,
    "sparse_top_k_categorical_accuracy SparseTopKCategoricalAccuracy": TopK,
    "auc AUC": AUROC,
    "Precision": partial(Precision, average="binary"),
    "Recall": partial(Recall, average="binary"),
    "mean_squared_error MeanSquaredError MSE": MSE,
    "mean_absolute_error MeanAbsoluteError MAE": MAE,
    "root_mean_squared_error RootMeanSquaredError": PooledRMSE,
    "r2_score R2Score": R2,
}
KERAS_METRICS: dict[str, Callable[..., Metric]] = {
    name: partial(constructor, name=name) for names, constructor in _CONSTRUCTORS.items() for name in names.split()
}

_ADVICE = {
    "mean_absolute_percentage_error MeanAbsolutePercentageError MAPE": (
        'Write "mape", which is a fraction and not a percentage: 0.1 where Keras has 10.'
    ),
    "f1_score F1Score": 'Write "f1", or "f1_macro" for the mean over the classes.',
}
# For the metrics of Keras's that have a relative here, but not an equal.
KERAS_METRIC_ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
