"""The supervised objective: `loss(model(x), y)`, for each of the model's outputs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from fitkit.adapters.base import Weights
from fitkit.adapters.outside_changes import explain_outside_change
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows, describe
from fitkit.data.labels import Classes, check_labels
from fitkit.errors import DataError, NoTargets, ShapeError
from fitkit.losses.base import RowLosses
from fitkit.losses.sums import accurate_sum, count_of, weighted_sum
from fitkit.metrics.base import Batch, Metric, by_position, traits_of
from fitkit.metrics.names import check_distinct
from fitkit.metrics.totals import for_each_metric
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.step.augment import Augmentation, augment_batch, average_over_augmentations
from fitkit.step.heads import Head, MetricsLike, prefixed, with_metrics
from fitkit.step.objective import Scored, Sums, TotalWeight, mean_loss
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.tracing.eager import is_eager


@dataclass(frozen=True, eq=False)
class Supervised:
    """The `Objective` that compares a model's outputs with targets. It needs one entry of each output for each row.

    Attributes:
        heads: The outputs, each with its loss and metrics.
        augment: The augmentations of training batches.
        classes: The class labels of each target, by the target's name. Losses that weigh classes by name need them.
        columns: The column names of each array that came from a frame. They name the labels of a multilabel target.
        reserved_terms: The names of terms that are reported as 0, for the update rule to fill in.
        tta: For test-time augmentation, the number of augmented copies whose outputs are averaged with the plain ones.
    """

    heads: tuple[Head, ...]
    augment: tuple[Augmentation, ...] = ()
    classes: Mapping[str, Classes] = field(default_factory=dict)
    columns: Mapping[str, Classes] = field(default_factory=dict)
    reserved_terms: tuple[str, ...] = ()
    tta: int = 0

    def __post_init__(self) -> None:
        check_distinct(metric.name for metric in self.metrics)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics of all heads."""
        return tuple(metric for head in self.heads for metric in head.metrics)

    def metrics_for(self, *, train: bool) -> tuple[Metric, ...]:
        """Return the metrics of a pass. Training leaves out those that need every row at once."""
        return tuple(metric for metric in self.metrics if not (train and isinstance(metric, WholeSetMetric)))

    def with_metrics(self, metrics: MetricsLike) -> "Supervised":
        """Return the objective with these metrics added."""
        return replace(self, heads=with_metrics(self.heads, metrics))

    def without_metrics(self, but: object = None) -> "Supervised":
        """Return the objective with no metrics, except any whose name is `but`."""
        heads = [replace(head, metrics=tuple(m for m in head.metrics if m.name == but)) for head in self.heads]
        return replace(self, heads=tuple(head for head in heads if head.loss or head.metrics))

    def prepare(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Rows:
        """Return the batch, augmented if the model is in training mode."""
        if not (model.train and self.augment):
            return batch
        output_shapes = functools.cache(lambda: self._output_shapes(model, weights, batch.x))
        return augment_batch(self.augment, self.heads, batch, keys.for_augmentation(), output_shapes)

    def __call__(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Scored:
        """Run the model on a prepared batch, and compute the losses and the metrics of its outputs."""
        outputs, variables = self.outputs(model, weights, batch.x, keys)
        return self._score(model, outputs, variables, batch)

    def total_weights(self, model: PureModel, weights: Weights, batch: Rows) -> list[TotalWeight]:
        """Return each loss's total weight. It depends on the targets alone, so zeros stand in for the outputs."""
        shapes = self._output_shapes(model, weights, batch.x)
        zeros = jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), shapes)
        return self._score(model, zeros, weights.variables, batch).total_weights

    def outputs(self, model: PureModel, weights: Weights, x: PyTree, keys: StepKeys) -> tuple[PyTree, list[jax.Array]]:
        """Return the model's outputs, checked to have an entry for each row, and its variables after the call."""

        def call(x: PyTree) -> tuple[PyTree, list[jax.Array]]:
            outputs, variables = model(weights, x, keys)
            _require_an_entry_per_row(outputs, x, model.split_name)
            return outputs, variables

        if not self.tta:
            return call(x)
        key = keys.for_augmentation()
        mean = average_over_augmentations(self.augment, self.heads, lambda x: call(x)[0], x, key, self.tta)
        return mean, weights.variables

    def row_losses(self, head: Head, outputs: PyTree, y: PyTree, split_name: str) -> RowLosses:
        """Return one head's loss for each row, given all of the outputs and targets."""
        assert head.loss is not None
        labels = (self.columns if head.loss_kind == "binary" else self.classes).get(head.target_name(y))
        try:
            return head.loss.row_losses(head.output(outputs), head.target(y), labels)
        except Exception as error:
            if clearer := explain_outside_change(error, f"The loss {head.loss.name}"):
                raise clearer from error
            if y is None:
                raise NoTargets(
                    f"There are no {describe(split_name, 'targets')}, so the loss {head.loss.name} got None, and "
                    f"failed: {error}. Use fk.Dataset(x, y)."
                ) from error
            raise

    def check_labels(self, split_name: str, y: PyTree, output_specs: PyTree, target_specs: PyTree) -> None:
        """Refuse, on the host, labels `y` that the model has no output for. The specs are the shapes of one batch."""
        for head in self.heads:
            output = head.output(output_specs)
            labels = head.target(y)
            if labels is None:
                continue
            target = head.target(target_specs)
            task = head.task(output, target)
            if task == "regression":
                continue
            what = describe(split_name, "targets") + ("" if head.key is None else f" for {head.key!r}")
            is_soft = target.shape == output.shape
            classes = self.classes.get(head.target_name(y))
            check_labels(what, labels, task, output.shape[-1], is_soft, classes, head.ignore_index)

    def _output_shapes(self, model: PureModel, weights: Weights, x: PyTree) -> PyTree:
        def run(weights: Weights, x: PyTree) -> PyTree:
            outputs, _ = self.outputs(model, weights, x, StepKeys())
            return outputs

        return run(weights, x) if is_eager() else jax.eval_shape(run, weights, x)

    def _score(self, model: PureModel, outputs: PyTree, variables: list[jax.Array], batch: Rows) -> Scored:
        count = count_of(batch.x)
        loss_sums: list[jax.Array] = []
        total_weights: list[TotalWeight] = []
        terms: dict[str, jax.Array] = {}
        by_head: dict[str, Sums] = {}
        for head in self.heads:
            head.check(describe(model.split_name, "targets"), head.output(outputs), head.target(batch.y))
            if head.loss is None:
                continue
            losses, own_weights, own_terms = self.row_losses(head, outputs, batch.y, model.split_name)
            row_weights = _product(own_weights, batch.weights)
            total = weighted_sum(f"The loss {head.loss.name}", losses, row_weights, count)
            share = total if head.weight == 1 else head.weight * total
            total_weight = _total_weight(row_weights, count)
            loss_sums.append(share)
            total_weights.append(total_weight)
            for name, term in own_terms.items():
                terms[prefixed(head.key, name)] = weighted_sum(f"The term {name!r}", term, batch.weights, count)
            if head.key is not None:
                by_head[prefixed(head.key, "loss")] = {"total": total, "share": share, "weight": total_weight}
        for name in self.reserved_terms:
            terms[name] = jnp.zeros(())

        sums: Sums
        if by_head:
            weight = _total_weight(batch.weights, count)
            sums = {"heads": by_head, "weight": weight, "loss": mean_loss(loss_sums, total_weights) * weight}
        else:
            sums = {"weight": total_weights[0], "loss": loss_sums[0]}
        sums["terms"] = terms
        sums["metrics"] = self._measure(model, jax.lax.stop_gradient(outputs), batch)
        return Scored(outputs, variables, loss_sums, total_weights, sums)

    def _measure(self, model: PureModel, outputs: PyTree, batch: Rows) -> dict[str, dict[str, jax.Array]]:
        """Return each metric's sums for this batch, by the metric's name."""
        head_of = {metric.name: head for head in self.heads for metric in head.metrics}
        return for_each_metric(
            self.metrics_for(train=model.train),
            model.split_name,
            lambda metric: _sums_of(metric, head_of[metric.name], outputs, batch),
            passing=DataError,
        )


def _sums_of(metric: Metric, head: Head, outputs: PyTree, batch: Rows) -> dict[str, jax.Array]:
    output = head.output(outputs)
    target = head.target(batch.y)
    task = head.task(output, target)
    tasks = traits_of(metric).tasks
    if task not in tasks:
        raise DataError(
            f"The metric {metric.name!r} is for {' or '.join(tasks)} tasks, but outputs of shape "
            f"{output.shape} under the loss {str(head.loss)!r} make a {task} one. Drop the metric, or "
            "change the loss."
        )
    remainder = (batch.remainder or {}).get(head.target_name(batch.y))
    if traits_of(metric).needs_classes:
        output = head.as_logits(output)
    seen = Batch(output, target, task, batch.weights, remainder)
    if head.ignore_index is not None and not isinstance(metric, WholeSetMetric):
        seen = by_position(seen, head.ignore_index)
    sums = metric.measure(seen)
    if not isinstance(sums, dict):
        raise TypeError(f"measure returned a {type(sums).__name__}, but it must return a dict of arrays")
    return {key: jnp.asarray(value, float) for key, value in sums.items()}


def _require_an_entry_per_row(outputs: PyTree, x: PyTree, split_name: str) -> None:
    count = count_of(x)
    leaves = jax.tree.leaves(outputs) or [outputs]
    for leaf in leaves:
        if getattr(leaf, "shape", ())[:1] != (count,):
            if len(leaves) > 1 and not getattr(leaf, "shape", ()):
                fix = "Repeat a single number, such as a penalty, for each row: jnp.full(len(x), penalty)."
            else:
                fix = (
                    "Look for a reshape, squeeze or mean that takes in the first axis, or for a missing channel axis "
                    "(x[..., None])."
                )
            raise ShapeError(
                f"For a batch of {describe(split_name, 'inputs')} of shape {jax.tree.map(jnp.shape, x)} the model "
                f"returns {getattr(leaf, 'shape', leaf)}, but it must return one entry for each of the {count} rows. "
                f"{fix}"
            )


def _product(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    """Multiply two sets of row weights, where None means that all rows count alike."""
    if first is None:
        return second
    return first if second is None else first * second


def _total_weight(row_weights: jax.Array | None, count: int) -> TotalWeight:
    return count if row_weights is None else accurate_sum(row_weights)
