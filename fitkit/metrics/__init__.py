"""Metrics: the scores that are reported beside the loss.

Pass them, or their names, as `fk.compile(metrics=[...])`. Each gives the score of the whole set, not a mean of the
batches' scores. Each honours row weights, and is NaN where it is undefined.
"""

from fitkit.metrics.base import Batch, Metric, from_rows
from fitkit.metrics.classification import Accuracy, Hamming, Perplexity, TopK
from fitkit.metrics.confusion import BalancedAccuracy, Dice, FBeta, IoU, Matthews, Precision, Recall
from fitkit.metrics.error_rates import CharErrorRate, WordErrorRate
from fitkit.metrics.ranking import AUROC, AveragePrecision
from fitkit.metrics.regression import MAE, MAPE, MSE, PSNR, R2, RMSE, Pearson
from fitkit.metrics.whole_set import from_numpy

__all__ = [
    "AUROC",
    "MAE",
    "MAPE",
    "MSE",
    "PSNR",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "Batch",
    "CharErrorRate",
    "Dice",
    "FBeta",
    "Hamming",
    "IoU",
    "Matthews",
    "Metric",
    "Pearson",
    "Perplexity",
    "Precision",
    "Recall",
    "TopK",
    "WordErrorRate",
    "from_numpy",
    "from_rows",
]
