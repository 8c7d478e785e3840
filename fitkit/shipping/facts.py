"""What an export records besides its function, so that it can check inputs and read outputs as the model did."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict

import jax
import jax.numpy as jnp
from jax.extend import core

from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import PyTree, map_named
from fitkit.base.warner import WARNING_NAMES, Warner
from fitkit.checks.batch_dependence import check_model
from fitkit.checks.inputs import embedding_sizes
from fitkit.checks.pixels import is_taken_as_unit_pixels
from fitkit.checks.scale import depends_on_scale
from fitkit.losses.base import FromFunction, Loss
from fitkit.losses.classification import LabelledWeights
from fitkit.losses.names import BUILT_IN_LOSSES
from fitkit.losses.quantile import several_quantiles
from fitkit.parallel import codec
from fitkit.prepare.base import TargetScale
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.prepared import stored_preparation
from fitkit.shipping.members import AppliedScaling, classes_of, columns_of
from fitkit.step.heads import Head
from fitkit.tracing.dataflow import graph_of
from fitkit.tracing.jaxpr import equations


def facts_of(
    parts: ModelParts, heads: Sequence[Head], traced: core.ClosedJaxpr, example: PyTree, outputs: PyTree
) -> dict[str, JsonValue]:
    """Return the facts as JSON values, given the trace of the exported function and the shapes that it maps."""
    vocabulary = parts.vocabulary
    graph = graph_of(traced)
    input_names = jax.tree.leaves(map_named(lambda name, _: name, "x", example))
    inputs = dict(zip(input_names, traced.jaxpr.invars, strict=True))
    tables = {name: list(embedding_sizes(traced.jaxpr, variable)) for name, variable in inputs.items()}
    # The scale of inputs that a preparation has rescaled says nothing about those that the export takes.
    nodes = dict(zip(input_names, graph.inputs, strict=True))
    unchecked = [name for name, node in nodes.items() if vocabulary.rescale_inputs or not depends_on_scale(graph, node)]
    scales = {name: own for name, own in parts.training_scales.items() if name not in unchecked}
    return {
        "columns": columns_of(parts),
        "outputs": [_describe_head(parts, head, outputs) for head in heads if head.loss],
        "names": {"classes": dict(vocabulary.classes), "columns": dict(vocabulary.columns)},
        "image_shape": None if vocabulary.image_shape is None else list(vocabulary.image_shape),
        "scales": {name: list(own) for name, own in scales.items()},
        "id_limits": {name: min(sizes) for name, sizes in tables.items() if sizes},
        "unit_pixels": [name for name, node in nodes.items() if is_taken_as_unit_pixels(graph, node)],
        "mixes_rows": check_model(graph, graph.inputs, graph.outputs, Warner(WARNING_NAMES)),
        "is_random": any(equation.primitive.name == "random_bits" for equation in equations(traced.jaxpr)),
        "is_coarse": _computes_coarsely(traced.jaxpr),
        "allow": list(parts.warner.allowed),
        "prepare": stored_preparation(parts),
    }


def heads_from(facts: dict[str, JsonValue]) -> tuple[Head, ...]:
    """Return the heads that `facts_of` described. They read outputs that are in the target's units."""
    if "outputs" not in facts:  # The first release recorded none.
        return (Head(None, _loss_from(None)),)
    return tuple(
        Head(own["key"], _loss_from(own["loss"]), own["weight"], (), own["squashing"], _scaling_from(own["scaling"]))
        for own in facts["outputs"]
    )


def _computes_coarsely(jaxpr: core.Jaxpr) -> bool:
    dtypes = {getattr(result.aval, "dtype", None) for equation in equations(jaxpr) for result in equation.outvars}
    return any(dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)


def _describe_head(parts: ModelParts, head: Head, outputs: PyTree) -> JsonValue:
    assert head.loss is not None
    classes = classes_of(parts, head, outputs)
    return {
        "key": head.key,
        "task": head.loss.task(getattr(head.output(outputs), "shape", ())),
        "classes": classes,
        "squashing": head.squashing,
        "quantiles": several_quantiles(head.loss),
        "loss": _describe_loss(head.loss, classes or ()),
        "has_losses": type(head.loss) in BUILT_IN_LOSSES.values(),
        "weight": head.weight,
        "scaling": None if head.scaling is None else asdict(head.scaling),
    }


def _describe_loss(loss: Loss, classes: Sequence[object]) -> JsonValue:
    """Describe a built-in loss, or the one that a user's class is derived from. A user's function gives None."""
    names: dict[type, str] = {kind: name for name, kind in BUILT_IN_LOSSES.items()}
    kind = next((kind for kind in type(loss).__mro__ if kind in names), None)
    if kind is None:
        return None
    arguments = {name: value for name, value in vars(loss).items() if name in inspect.signature(kind).parameters}
    for name, value in arguments.items():
        if isinstance(value, LabelledWeights) and set(value.labels) == set(classes):
            arguments[name] = value.in_order(classes)
    return {"name": names[kind], "arguments": codec.encode(arguments, [])}


def _loss_from(stored: JsonValue) -> Loss:
    if stored is None:
        return FromFunction(_loss_that_is_not_stored)
    return BUILT_IN_LOSSES[stored["name"]](**codec.decode(stored["arguments"], []))


def _loss_that_is_not_stored(outputs: PyTree, targets: PyTree) -> jax.Array:
    return jnp.zeros(len(jax.tree.leaves(outputs)[0]))


def _scaling_from(stored: JsonValue) -> AppliedScaling | None:
    if stored is None:
        return None
    target = TargetScale(tuple(stored["target"]["center"]), tuple(stored["target"]["scale"]))
    return AppliedScaling(**{**stored, "target": target})
