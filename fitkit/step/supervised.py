"""A model's outputs, each with its loss and metrics."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fitkit.base.arguments import known_name, number_within
from fitkit.base.tasks import Task, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.trees import is_tree, name_within
from fitkit.data.encoder import TargetSpec, entry_of
from fitkit.errors import NoTargets, ShapeError
from fitkit.losses.base import Loss
from fitkit.losses.names import resolve_loss
from fitkit.metrics.base import Metric, traits_of
from fitkit.metrics.names import resolve_metric


def prefixed(key: Any, name: str) -> str:
    return name if key is None else f"{key if isinstance(key, str) else f'output_{key}'}_{name}"


@dataclass(frozen=True, eq=False)
class Head:
    """The output under `key`, or with None all that the module returns. One without a loss only has metrics."""

    key: Any
    loss: Loss | None
    weight: float = 1.0
    metrics: tuple[Metric, ...] = ()

    @property
    def ignore_index(self) -> int | None:
        return self.loss.ignore_index if self.loss else None

    @property
    def has_a_named_loss(self) -> bool:
        return self.loss is not None and self.loss.kind != "custom"

    @property
    def target_spec(self) -> TargetSpec:
        """What the loss and the metrics need of their target."""
        loss = self.loss
        return TargetSpec(
            self.key,
            is_class=loss is not None and loss.classifies,
            numeric_loss=loss.name if loss and loss.kind == "regression" else None,
            needs_remainder=any(traits_of(metric).needs_exact_targets for metric in self.metrics),
        )

    def output(self, outputs: Any) -> Any:
        return outputs if self.key is None else entry_of("model's outputs", outputs, self.key)

    def target(self, y: Any) -> Any:
        """One array of targets serves every head."""
        return entry_of("targets", y, self.key) if self.key is not None and isinstance(y, dict | tuple) else y

    def target_name(self, y: Any) -> str:
        return name_within("y", self.key if is_tree(y) else None)

    def task(self, outputs: Any, targets: Any) -> Task:
        """How the metrics read the outputs. Under a user's own loss, the shapes decide."""
        if self.loss and self.has_a_named_loss:
            return self.loss.task(outputs.shape)
        if not any(traits_of(metric).needs_classes for metric in self.metrics):
            return "regression"
        outputs, targets = outputs.shape, targets.shape
        if len(outputs) > 1 and outputs[-1] > 1 and same_but_for_trailing_ones(outputs[:-1], targets):
            return "multiclass"
        if len(outputs) > 1 and outputs[-1] > 1 and outputs == targets:
            raise ShapeError(
                f"Outputs and targets are both {outputs}, so under a loss of your own a class metric cannot tell "
                "one-hot classes from several labels a row. Use class numbers as targets, a named loss, or a "
                "metric function of your own."
            )
        if not same_but_for_trailing_ones(outputs, targets):
            raise ShapeError(
                f"The model returns {outputs} but the targets are {targets}. A class metric needs one logit per "
                "class and class numbers as targets, or one logit and 0 or 1."
            )
        return yes_or_no_task(outputs)

    def check(self, what: str, outputs: Any, targets: Any) -> None:
        """Refuse what the loss or a built-in metric cannot compare."""
        users = [f"The loss {self.loss.name!r}"] if self.loss and self.has_a_named_loss else []
        users += [f"The metric {metric.name!r}" for metric in self.metrics if traits_of(metric).needs_arrays]
        if users and targets is None:
            raise NoTargets(
                f"There are no {what} to compare the outputs with. Use fk.Dataset(x, y), batches (x, y), or for an "
                "autoencoder fk.Dataset(x, x). Only a loss function of your own can do without."
            )
        for found, value in (("model returns", outputs), (f"{what} are", targets)):
            if users and not hasattr(value, "shape"):
                raise ShapeError(
                    f"{users[0]} needs one array, but the {found} a {type(value).__name__}. Give a loss and metrics "
                    'for each output, as in loss={"price": "mse"} and metrics={"price": ["r2"]}, or use functions.'
                )
        if self.loss and self.has_a_named_loss:
            self.loss.check_shapes(what, outputs.shape, targets.shape)


def resolve_heads(loss: Any, loss_weights: Any) -> tuple[Head, ...]:
    if not isinstance(loss, Mapping | tuple | list):
        if loss_weights is not None:
            raise ValueError("loss_weights weighs the losses of several outputs, but there is one loss. Leave it out.")
        return (Head(None, resolve_loss(loss)),)
    losses, weights = (dict(v) if isinstance(v, Mapping) else dict(enumerate(v or ())) for v in (loss, loss_weights))
    if not losses:
        raise ValueError("loss is empty. Give a loss for at least one output.")
    for key in weights.keys() - losses.keys():
        known_name("output in loss_weights", key, map(str, losses))
    return tuple(
        Head(key, resolve_loss(one), number_within(f"loss_weights[{key!r}]", weights.get(key, 1), 0))
        for key, one in losses.items()
    )


def with_metrics(heads: tuple[Head, ...], metrics: Any) -> tuple[Head, ...]:
    """Add one metric, a list, or a dict of those by output. None stands for accuracy under a classification loss."""
    if metrics is None:
        metrics = {head.key: "accuracy" for head in heads if head.loss and head.loss.classifies}
    by_key = {head.key: head for head in heads}
    only = heads[0].key if len(heads) == 1 else None
    for key, chosen in metrics.items() if isinstance(metrics, Mapping) else [(only, metrics)]:
        head, added = by_key.get(key, Head(key, None)), []
        for metric in map(
            resolve_metric, [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else chosen
        ):
            if traits_of(metric).needs_classes and head.loss and head.loss.kind == "regression":
                raise ValueError(
                    f"The metric {metric.name!r} needs classes, but {head.loss.name!r} is a regression loss. "
                    'Use loss="cross_entropy" or "binary_cross_entropy", or drop the metric.'
                )
            added.append(metric if key is None else copy.copy(metric))
            if key is not None:
                added[-1].name = prefixed(key, metric.name)
        by_key[key] = replace(head, metrics=(*head.metrics, *added))
    return tuple(head for head in by_key.values() if head.loss or head.metrics)
