"""From what users write in `metrics=` to metric objects."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fitkit import metrics
from fitkit.base.arguments import known_name
from fitkit.base.scores import VALID_PREFIX
from fitkit.metrics.base import Metric, from_rows

_AVERAGED: dict[str, Callable[..., Metric]] = {
    "precision": metrics.Precision,
    "recall": metrics.Recall,
    "f1": metrics.FBeta,
    "f2": partial(metrics.FBeta, 2),
    "dice": metrics.Dice,
    "iou": metrics.IoU,
}
_NAMED: dict[str, Callable[..., Metric]] = {
    **{kind.name: kind for name in metrics.__all__ if hasattr(kind := getattr(metrics, name), "name")},
    "top_5": metrics.TopK,
    **_AVERAGED,
    **{
        f"{name}_{average}": partial(kind, average=average)
        for name, kind in _AVERAGED.items()
        for average in ("binary", "micro", "macro", "weighted")
    },
}


def resolve_metric(metric: Any) -> Metric:
    if isinstance(metric, type):
        raise TypeError(f"A metric must be an object, but got the class {metric.__name__}. Add the parentheses.")
    if isinstance(metric, Metric):
        return _checked(metric)
    if callable(metric):
        if str(getattr(getattr(metric, "func", metric), "__module__", "")).startswith("sklearn."):
            raise TypeError(f"scikit-learn's functions cannot be traced. Wrap it: fk.metrics.from_numpy({metric!r}).")
        return from_rows(metric)
    if isinstance(metric, str) and (top := re.fullmatch(r"top_?(\d+)(_accuracy)?", metric)):
        return metrics.TopK(int(top[1]), name=metric)
    return _NAMED[known_name("metric", metric, _NAMED)]()


def _checked(metric: Metric) -> Metric:
    owner = type(metric).__name__
    if not isinstance(getattr(metric, "name", None), str) or not metric.name:
        raise ValueError(f"The metric {owner} has no name. Set its `name` to a string.")
    if metric.higher_is_better not in (True, False, None):
        raise ValueError(f"{owner}.higher_is_better is {metric.higher_is_better!r}, but must be True, False or None.")
    try:
        format(1.0, metric.format)
    except (TypeError, ValueError):
        raise ValueError(f'{owner}.format is {metric.format!r}, but it must format a float, as ".2%" does.') from None
    return metric


def check_distinct(names: Iterable[str]) -> None:
    """Refuse names that would overwrite one another in the history."""
    taken = {"loss", "lr", "epoch"}
    for name in names:
        if name in taken or name.startswith(VALID_PREFIX):
            raise ValueError(
                f"The score name {name!r} is taken. Names must differ from each other and from 'loss', 'lr' and "
                f"'epoch', and must not begin with {VALID_PREFIX!r}. Rename it; a function goes by its __name__."
            )
        taken.add(name)
