"""From what users write in `metrics=` to metric objects."""

from collections.abc import Callable, Iterable
from typing import Any

from fitkit.arguments import known_name
from fitkit.events import VALID_PREFIX
from fitkit.metrics.base import FromRows, Metric
from fitkit.metrics.classification import Accuracy

_NAMED: dict[str, Callable[[], Metric]] = {"accuracy": Accuracy}


def resolve_metric(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        return FromRows(metric)
    return _NAMED[known_name("metric", metric, _NAMED)]()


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
