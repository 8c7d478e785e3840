"""Turns what users pass in `metrics=` into `Metric` objects, and checks their names."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from fitkit import metrics
from fitkit.base.arguments import known_name
from fitkit.base.keras_objects import describe_keras_object, keras_class_of
from fitkit.base.scores import VALID_PREFIX
from fitkit.losses.rowwise import RowFunction
from fitkit.metrics.base import Metric, from_rows
from fitkit.metrics.confusion import AVERAGES
from fitkit.metrics.keras_names import KERAS_METRIC_ADVICE, KERAS_METRICS
from fitkit.metrics.whole_set import is_from_sklearn

MetricLike = str | Metric | RowFunction
_Constructor = Callable[..., Metric]

_TOP_K_NAME = re.compile(r"top_?(?P<k>\d+)(_accuracy)?")

# These names may be followed by an average, as in "f1_macro".
_AVERAGED: dict[str, _Constructor] = {
    "precision": metrics.Precision,
    "recall": metrics.Recall,
    "f1": metrics.FBeta,
    "f2": partial(metrics.FBeta, 2),
    "dice": metrics.Dice,
    "iou": metrics.IoU,
}


def _constructors_by_name() -> dict[str, _Constructor]:
    exported = [getattr(metrics, name) for name in metrics.__all__]
    constructors = {value.name: value for value in exported if hasattr(value, "name")}
    constructors["top_5"] = metrics.TopK  # Any k is accepted. This entry shows the form in error messages.
    constructors.update(_AVERAGED)
    for name, constructor in _AVERAGED.items():
        for average in AVERAGES:
            constructors[f"{name}_{average}"] = partial(constructor, average=average)
    return constructors


_CONSTRUCTORS = _constructors_by_name()


def resolve_metric(metric: MetricLike) -> Metric:
    """Return the `Metric` for a name, a function of `(outputs, targets)` or a metric object."""
    if isinstance(metric, type):
        raise TypeError(f"A metric must be an object, but got the class {metric.__name__}. Add the parentheses.")
    if isinstance(metric, Metric):
        _check_attributes(metric)
        return metric
    if keras_class := keras_class_of(metric):
        raise TypeError(f"{describe_keras_object('metric', metric)} {_advice_for_keras_class(keras_class)}")
    if callable(metric):
        if is_from_sklearn(metric):
            raise TypeError(f"scikit-learn's functions cannot be traced. Wrap it: fk.metrics.from_numpy({metric!r}).")
        return from_rows(metric)
    if isinstance(metric, str) and (match := _TOP_K_NAME.fullmatch(metric)):
        return metrics.TopK(int(match["k"]), name=metric)
    if isinstance(metric, str) and metric in KERAS_METRICS:
        return KERAS_METRICS[metric]()
    if isinstance(metric, str) and metric in KERAS_METRIC_ADVICE:
        raise ValueError(f"Unknown metric {metric!r}. {KERAS_METRIC_ADVICE[metric]}")
    name = known_name("metric", metric, _CONSTRUCTORS)
    return _CONSTRUCTORS[name]()


def _advice_for_keras_class(name: str) -> str:
    if name in KERAS_METRICS:
        return f'Write metrics=["{name}"]. To give it a name or settings, take its equal from fk.metrics.'
    return KERAS_METRIC_ADVICE.get(name, "Take one from fk.metrics, or pass a function (outputs, targets).")


def check_distinct(names: Iterable[str]) -> None:
    """Raise `ValueError` for score names that would overwrite one another in the history."""
    taken = {"loss", "lr", "epoch"}
    for name in names:
        if name in taken or name.startswith(VALID_PREFIX):
            raise ValueError(
                f"The score name {name!r} is taken. Names must differ from each other and from 'loss', 'lr' and "
                f"'epoch', and must not begin with {VALID_PREFIX!r}. Rename it; a function goes by its __name__."
            )
        taken.add(name)


def _check_attributes(metric: Metric) -> None:
    """Raise `ValueError` unless the attributes that a user's subclass sets can be used."""
    class_name = type(metric).__name__
    if not isinstance(getattr(metric, "name", None), str) or not metric.name:
        raise ValueError(f"The metric {class_name} has no name. Set its `name` to a string.")
    if metric.higher_is_better not in (True, False, None):
        raise ValueError(
            f"{class_name}.higher_is_better is {metric.higher_is_better!r}, but must be True, False or None."
        )
    try:
        format(1.0, metric.format)
    except (TypeError, ValueError):
        raise ValueError(
            f'{class_name}.format is {metric.format!r}, but it must format a float, as ".2%" does.'
        ) from None
