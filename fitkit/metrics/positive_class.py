"""Which metrics change when the positive and the negative class change places."""

from fitkit.metrics.base import Metric
from fitkit.metrics.confusion import Dice, FBeta, IoU, Precision, Recall
from fitkit.metrics.ranking import AveragePrecision


def depends_on_positive_class(metric: Metric) -> bool:
    """Return whether a metric scores only the last of two classes. Nothing is known of a user's own metrics."""
    if isinstance(metric, Precision | Recall | FBeta | Dice | IoU):
        return metric.average in (None, "binary")
    return isinstance(metric, AveragePrecision)
