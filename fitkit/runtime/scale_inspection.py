"""Sampling a split's arrays for the checks of their scale, and remembering the scale of the training data."""

from collections.abc import Mapping, Sequence

import jax

from fitkit.adapters.base import Weights
from fitkit.base.trees import PyTree, map_named
from fitkit.checks import pixels, scale
from fitkit.checks.batch_graph import BatchGraph
from fitkit.data.batch import Rows, describe
from fitkit.feeds.source import Source
from fitkit.feeds.streamed import StreamSource
from fitkit.runtime.parts import ModelParts
from fitkit.step.pure_model import PureModel
from fitkit.tracing.dataflow import Graph, Node

_LEAST_VALUES_IN_A_WIDE_ROW = 8


def inspect_scale(parts: ModelParts, model: PureModel, weights: Weights, traced: BatchGraph, source: Source) -> None:
    """Warn of training rows that are far from unit scale, and of other rows that are far from the training rows."""
    rows = source.rows
    what = describe(model.split_name, "data")
    inputs = _input_samples(traced.batch.x, rows.x)
    pixels.warn_of_pixel_range(traced.graph, inputs, what, parts.warner)
    samples = inputs + _target_samples(parts, traced.scored.outputs, rows)
    # Of a stream there is only the first batch. If its rows are narrow and sorted, it does not stand for the rest.
    is_stream = isinstance(source, StreamSource)
    typical = [sample for sample in samples if not is_stream or sample.values[0].size >= _LEAST_VALUES_IN_A_WIDE_ROW]
    if not model.train:
        scale.warn_of_another_scale(traced.graph, typical, parts.training_scales, what, parts.warner)
        return
    pixels.warn_of_second_division(traced.graph, inputs, parts.warner)
    params = dict(zip(traced.weights.params, weights.params, strict=True))
    is_plain_descent = parts.update.optimizer.name == "sgd"
    scale.warn_if_far_from_unit_scale(traced.graph, samples, params, is_plain_descent, parts.warner)
    parts.training_scales.clear()
    parts.training_scales.update({sample.name: sample.scale for sample in typical})


def inspect_scale_of_inputs(parts: ModelParts, graph: Graph, nodes: PyTree, x: PyTree) -> None:
    """Warn of inputs to predict from that are far from the training rows. `nodes` has a node for each array."""
    if pixels.takes_unit_pixels(graph):
        pixels.warn_of_pixel_range(graph, _input_samples(nodes, x), "inputs", parts.warner)
    if parts.training_scales:
        scale.warn_of_another_scale(graph, _input_samples(nodes, x), parts.training_scales, "inputs", parts.warner)


def restore_scales(parts: ModelParts, stored: Mapping[str, Sequence[float]]) -> None:
    """Replace what a model knows of its training data's scale by what was stored with the weights that it loaded."""
    parts.training_scales.clear()
    parts.training_scales.update({name: scale.Scale(*numbers) for name, numbers in stored.items()})


def _input_samples(nodes: PyTree, x: PyTree) -> list[scale.Sample]:
    names = map_named(lambda name, _: name, "x", x)
    samples = map(scale.sample_of, jax.tree.leaves(names), jax.tree.leaves(nodes), jax.tree.leaves(x))
    return [sample for sample in samples if sample is not None]


def _target_samples(parts: ModelParts, outputs: PyTree, rows: Rows) -> list[scale.Sample]:
    """Return samples of the targets of the built-in regression losses. A user's own loss may rescale its targets."""
    y = rows.y
    samples = []
    for head in parts.objective.heads:
        output = head.output(outputs)
        if head.loss_kind == "regression" and isinstance(output, Node) and hasattr(head.target(y), "dtype"):
            samples.append(scale.sample_of(head.target_name(y), output, head.target(y), rows.weights))
    return [sample for sample in samples if sample is not None]
