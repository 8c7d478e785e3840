"""Heads: each of a model's outputs, together with its loss and its metrics."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from fitkit.base.arguments import known_name, number_within
from fitkit.base.tasks import Shape, Task, same_but_for_trailing_ones, yes_or_no_task
from fitkit.base.trees import PyTree, with_entry
from fitkit.data.encoder import TargetSpec, entry_of
from fitkit.errors import NoTargets, ShapeError
from fitkit.losses.base import Loss
from fitkit.losses.names import LossLike, resolve_loss
from fitkit.metrics.base import Metric, traits_of
from fitkit.metrics.names import MetricLike, resolve_metric
from fitkit.prepare.output_scaling import OutputScaling

# The name or the index of one of a model's outputs. None stands for all that the model returns.
OutputKey: TypeAlias = str | int | None

# The forms in which users give losses and metrics. The keys are output keys, typed as Any because a Mapping's key type
# is invariant, so that Mapping[OutputKey, ...] would refuse a user's dict[str, ...].
LossesLike: TypeAlias = LossLike | Mapping[Any, LossLike] | tuple[LossLike, ...] | list[LossLike]
LossWeights: TypeAlias = Mapping[Any, float] | Sequence[float]
MetricsLike: TypeAlias = (
    MetricLike | Iterable[MetricLike | Iterable[MetricLike] | None] | Mapping[Any, MetricLike | Iterable[MetricLike]]
)

_Value = TypeVar("_Value")

_LEAST_PROBABILITY = 1e-37  # Its logarithm is still finite in float32.
_LEAST_COMPLEMENT = 2.0**-25  # A float32 probability that is nearer to 1 than this has been rounded to 1.


def prefixed(key: OutputKey, name: str) -> str:
    """Return the name under which an output's score is reported, such as "price_mae" or "output_1_loss"."""
    if key is None:
        return name
    return f"{key}_{name}" if isinstance(key, str) else f"output_{key}_{name}"


@dataclass(frozen=True, eq=False)
class Head:
    """One of a model's outputs, with its loss and its metrics.

    Attributes:
        key: Which output it is.
        loss: Its loss, or None if it only has metrics.
        weight: The factor of its loss in the total loss.
        metrics: Its metrics, whose names are already prefixed with the key.
        squashing: "sigmoid" or "softmax" if the output is known to hold the probabilities that one of these gives.
        scaling: The way from the module's output to the target's units, if the module learns a scaled target.
    """

    key: OutputKey
    loss: Loss | None
    weight: float = 1.0
    metrics: tuple[Metric, ...] = ()
    squashing: str | None = None
    scaling: OutputScaling | None = None

    @property
    def loss_kind(self) -> str | None:
        """The kind of its loss, such as "multiclass" or "custom", or None if it has no loss."""
        return None if self.loss is None else self.loss.kind

    @property
    def builtin_loss(self) -> Loss | None:
        """Its loss, unless that is a function of the user's own, about which nothing is known."""
        return None if self.loss_kind == "custom" else self.loss

    @property
    def ignore_index(self) -> int | None:
        """The label that marks targets to leave out of the loss and the metrics, such as padding, or None."""
        return None if self.loss is None else self.loss.ignore_index

    @property
    def target_spec(self) -> TargetSpec:
        """What the loss and the metrics need of their target."""
        loss = self.loss
        return TargetSpec(
            self.key,
            is_class=loss is not None and loss.classifies,
            ignore_index=self.ignore_index,
            is_yes_or_no=self.loss_kind == "binary",
            numeric_loss=loss.name if loss and loss.kind == "regression" else None,
            needs_remainder=any(traits_of(metric).needs_exact_targets for metric in self.metrics),
        )

    def output(self, outputs: PyTree) -> PyTree:
        """Return this head's part of what the model returned."""
        return outputs if self.key is None else entry_of("model's outputs", outputs, self.key)

    def as_logits(self, output: PyTree) -> PyTree:
        """Return this head's output, a JAX or a NumPy array, as the logits that class metrics take."""
        if self.squashing is None:
            return output
        numpy = output.__array_namespace__()
        probabilities = output.astype("float32")
        logits = numpy.log(numpy.maximum(probabilities, _LEAST_PROBABILITY))
        if self.squashing == "sigmoid":
            logits -= numpy.log(numpy.maximum(1 - probabilities, _LEAST_COMPLEMENT))
        return logits

    def for_loss(self, output: PyTree) -> PyTree:
        """Return this head's output as its loss takes it. A user's own function gets it as it is."""
        return output if self.builtin_loss is None else self.as_logits(output)

    def target(self, y: PyTree) -> PyTree:
        """Return this head's part of the targets. If they are one array, it serves every head."""
        return self.target_spec.select(y)

    def target_name(self, y: PyTree) -> str:
        """Return the name of this head's array of targets, such as "y" or "y['price']"."""
        return self.target_spec.name_in(y)

    def task(self, output: PyTree, target: PyTree) -> Task:
        """Return how the metrics are to read the output. Under a user's own loss, the shapes decide."""
        if self.builtin_loss is not None:
            return self.builtin_loss.task(output.shape)
        if any(traits_of(metric).needs_classes for metric in self.metrics):
            return _classification_task(output.shape, target.shape)
        return "regression"

    def check(self, what: str, output: PyTree, target: PyTree) -> None:
        """Refuse an output and a target that a built-in loss or metric cannot compare. `what` names the targets."""
        consumers = [f"The metric {metric.name!r}" for metric in self.metrics if traits_of(metric).needs_arrays]
        if self.builtin_loss is not None:
            consumers.insert(0, f"The loss {self.builtin_loss.name!r}")
        if not consumers:
            return
        if target is None:
            raise NoTargets(
                f"There are no {what} to compare the outputs with. Use fk.Dataset(x, y), batches (x, y), or for an "
                "autoencoder fk.Dataset(x, x); a folder of images needs a folder for each class. Only a loss function "
                "of your own can do without."
            )
        for subject, value in (("model returns", output), (f"{what} are", target)):
            if not hasattr(value, "shape"):
                raise ShapeError(
                    f"{consumers[0]} needs one array, but the {subject} a {type(value).__name__}. Give a loss and "
                    'metrics for each output, as in loss={"price": "mse"} and metrics={"price": ["r2"]}, or use '
                    "functions."
                )
        if self.builtin_loss is not None:
            self.builtin_loss.check_shapes(what, output.shape, target.shape)


def in_target_units(heads: Iterable[Head], outputs: PyTree) -> PyTree:
    """Return what a module returned, with each output that stands for a scaled target in that target's own units."""
    for head in heads:
        if head.scaling is None:
            continue
        converted = head.scaling.in_target_units(head.output(outputs))
        outputs = converted if head.key is None else with_entry(outputs, head.key, converted)
    return outputs


def _classification_task(outputs: Shape, targets: Shape) -> Task:
    """Return the kind of classification that these shapes imply, or raise a ShapeError if they imply none."""
    has_several_logits = len(outputs) > 1 and outputs[-1] > 1
    if has_several_logits and same_but_for_trailing_ones(outputs[:-1], targets):
        return "multiclass"
    if has_several_logits and outputs == targets:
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


def resolve_heads(loss: LossesLike, loss_weights: LossWeights | None) -> tuple[Head, ...]:
    """Check these two arguments of `fk.compile`, and return a head for each loss."""
    if not isinstance(loss, Mapping | tuple | list):
        if loss_weights is not None:
            raise ValueError("loss_weights weighs the losses of several outputs, but there is one loss. Leave it out.")
        return (Head(None, resolve_loss(loss)),)
    losses = _by_output(loss)
    weights = _by_output(loss_weights)
    if not losses:
        raise ValueError("loss is empty. Give a loss for at least one output.")
    for unknown_key in weights.keys() - losses.keys():
        known_name("output in loss_weights", unknown_key, map(str, losses))  # This raises, and lists the known keys.
    heads = []
    for key, given_loss in losses.items():
        resolved_loss = resolve_loss(given_loss)
        weight = number_within(f"loss_weights[{key!r}]", weights.get(key, 1), 0)
        heads.append(Head(key, resolved_loss, weight))
    return tuple(heads)


def _by_output(values: Mapping[Any, _Value] | Sequence[_Value] | None) -> dict[OutputKey, _Value]:
    """Return the values keyed by output. Those of a sequence are keyed by their indices."""
    return dict(values) if isinstance(values, Mapping) else dict(enumerate(values or ()))


def with_metrics(heads: tuple[Head, ...], metrics: MetricsLike | None) -> tuple[Head, ...]:
    """Return the heads with these metrics added. None stands for accuracy under each classification loss.

    Metrics for an output that has no loss get a head of their own.
    """
    by_output: Mapping[OutputKey, Any]  # Which form the user gave is known only here, at run time.
    if metrics is None:
        by_output = {head.key: "accuracy" for head in heads if head.loss and head.loss.classifies}
    elif isinstance(metrics, Mapping):
        by_output = metrics
    elif isinstance(metrics, tuple | list) and _are_by_position(heads, metrics):
        by_output = {index: chosen for index, chosen in enumerate(metrics) if chosen is not None}
    else:
        by_output = {heads[0].key if len(heads) == 1 else None: metrics}
    by_key = {head.key: head for head in heads}
    for key, chosen in by_output.items():
        head = by_key.get(key, Head(key, None))
        added = [_metric_for(head, metric) for metric in _listed(chosen)]
        by_key[key] = replace(head, metrics=(*head.metrics, *added))
    return tuple(head for head in by_key.values() if head.loss or head.metrics)


def _are_by_position(heads: tuple[Head, ...], metrics: Sequence[Any]) -> bool:
    """Return whether a sequence has an entry for each output, as the losses had, and not metrics of all outputs."""
    output_count = sum(isinstance(head.key, int) and head.loss is not None for head in heads)
    if not output_count:
        return False
    if any(entry is None or isinstance(entry, tuple | list) for entry in metrics):
        if len(metrics) < output_count:
            raise ValueError(
                f"There are {output_count} losses, but metrics has entries for {len(metrics)} of the outputs. Give "
                'one for each, in the same order, with [] for none: metrics=(["mae"], []).'
            )
        return True
    # A function may take all outputs at once, but a built-in metric cannot.
    needs_one_output = any(traits_of(resolve_metric(entry)).needs_arrays for entry in metrics)
    return needs_one_output and len(metrics) == output_count


def _listed(chosen: MetricLike | Iterable[MetricLike]) -> list[MetricLike]:
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        return [chosen]
    return list(chosen)


def _metric_for(head: Head, chosen: MetricLike) -> Metric:
    """Return the metric, named after the head's output. Refuse a metric of classes under a regression loss."""
    metric = resolve_metric(chosen)
    if traits_of(metric).needs_classes and head.loss and head.loss.kind == "regression":
        raise ValueError(
            f"The metric {metric.name!r} needs classes, but {head.loss.name!r} is a regression loss. "
            'Use loss="cross_entropy" or "binary_cross_entropy", or drop the metric.'
        )
    if head.key is None:
        return metric
    renamed = copy.copy(metric)  # The user may have given the same object for another output.
    renamed.name = prefixed(head.key, metric.name)
    return renamed
