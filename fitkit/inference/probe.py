"""Telling whether a model computes with stored weights what the model that saved them did.

Names and shapes cannot show another activation. So a saved model has a probe: some of its outputs for made-up inputs.
Unlike a digest of the trace, these hold in every version of JAX and on every machine, and they show nothing of the
user's data but its shape. A probe only advises, so a model that cannot run one is saved and loaded without it.
"""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import PyTree
from fitkit.data.ragged.padding import PaddedInputs
from fitkit.parallel.codec import decode, encode
from fitkit.parallel.sharding import placed, weight_specs
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.programs import Trace, compile_program, trace
from fitkit.step.pure_model import StepKeys
from fitkit.tracing.activations import activations_between
from fitkit.tracing.dataflow import descendants, graph_of
from fitkit.tracing.eager import is_eager

_ROWS = 2
_VALUES_KEPT_PER_OUTPUT = 16
_MOST_VALUES_IN_A_ROW = 2**24
_MOST_GUESSES = 4
# How far rounding may move an output, as a share of the largest output and as a number, by whether 16 bits are used.
_TOLERANCES = {False: (2e-3, 1e-4), True: (0.1, 0.1)}


class Probe(TypedDict):
    """A probe, as a saved model holds it. docs/formats.md has the fields."""

    inputs: JsonValue
    shapes: list[list[int]]
    outputs: list[list[float]]
    is_coarse: bool


class Activations(TypedDict):
    """What a checkpoint holds in place of a probe, which would cost each fit a compilation."""

    inputs: JsonValue
    kinds: list[str]


class _Traced(NamedTuple):
    """The model in evaluation mode, with its weights and the names of those in the order of the trace's inputs."""

    trace: Trace
    weights: Weights
    names: list[str]


def take_probe(parts: ModelParts) -> Probe | None:
    """Return a probe of the model, or None if it draws random numbers or no inputs are known that it takes."""
    rows = [parts.last_row.specs] if parts.last_row.specs is not None else _guessed_rows(parts)
    return next(filter(None, (_probe_with(parts, row) for row in rows)), None)


def repeats_probe(parts: ModelParts, stored: Probe) -> bool | None:
    """Return whether the model gives the stored outputs, or None if that cannot be told."""
    own = _probe_with(parts, row_of(stored))
    if own is None or own["shapes"] != stored["shapes"]:  # A `forward` may well choose other outputs.
        return None
    relative, absolute = _TOLERANCES[own["is_coarse"] or stored["is_coarse"]]
    answer = None
    for pair in zip(own["outputs"], stored["outputs"], strict=True):
        values = np.array(pair, float)
        found, expected = values[:, np.isfinite(values).all(axis=0)]
        if not len(found):
            continue
        if np.abs(found - expected).max() > absolute + relative * np.abs(expected).max():
            return False
        answer = True
    return answer


def stored_activations(parts: ModelParts, kinds: list[str]) -> Activations | None:
    """Return a model's kinds of activation as a checkpoint holds them, or None if its inputs cannot be stored."""
    if parts.last_row.specs is None or not kinds:
        return None
    try:
        return Activations(inputs=_encoded_row(parts.last_row.specs), kinds=kinds)
    except Exception:
        return None


def swaps_an_activation(parts: ModelParts, stored: Activations) -> bool:
    """Return whether the model lacks one of the stored kinds of activation, and has another.

    Either alone may come from the mode, as sampling does, or from a `forward` that adds a softmax.
    """
    traced = _trace_if_possible(parts, row_of(stored))
    if traced is None:
        return False
    graph = graph_of(traced.trace.traced.jaxpr)
    own = set(activations_between(graph, graph.inputs[: len(traced.names)], graph.outputs))
    return not (own <= set(stored["kinds"]) or own >= set(stored["kinds"]))


def inputs_meet(parts: ModelParts, row: PyTree, names: Collection[str]) -> bool:
    """Return whether the model takes such rows, and the first parameters that they meet are among those named."""
    traced = _trace_if_possible(parts, row)
    if traced is None:
        return False
    graph = graph_of(traced.trace.traced.jaxpr)
    params = dict(zip(traced.names, graph.inputs[: len(traced.weights.params)], strict=False))
    from_params = descendants(graph, params.values())
    unmixed = descendants(graph, graph.inputs[len(traced.names) :]) - from_params
    meetings = (node for node in graph.nodes if node in from_params and not unmixed.isdisjoint(node.inputs))
    first_meeting = next(meetings, None)
    from_named = descendants(graph, [node for name, node in params.items() if name in names])
    return first_meeting is None or first_meeting in from_named


def initialize_if_stored_shapes_differ(parts: ModelParts, stored: Probe) -> bool:
    """Give a module arrays of its own if those that it has just taken from a file do not fit it. Return whether so.

    This is for a module that had no arrays, and so could not compare their shapes with the file's.
    """
    row = row_of(stored)
    if not _can_trace(parts, row) or _trace_if_possible(parts, row) is not None:
        return False
    try:
        with parts.devices.tracing():
            parts.adapter.initialize(PaddedInputs(_made_up_batch(row), None), None, "inputs", _ROWS)
    except Exception:  # It takes other inputs than the saved model did, which says nothing about its weights.
        return False
    return True


def row_of(probe: Probe | Activations) -> PyTree:
    """Return the shape and dtype of each array in a row of a probe's inputs."""

    def spec(text: str) -> jax.ShapeDtypeStruct:
        dtype, shape = json.loads(text)
        return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))

    return jax.tree.map(spec, decode(probe["inputs"], []))


def _encoded_row(row: PyTree) -> JsonValue:
    return encode(jax.tree.map(lambda spec: json.dumps([spec.dtype.name, spec.shape]), row), [])


def _guessed_rows(parts: ModelParts) -> list[PyTree]:
    """Return rows that a model which has never run may take: vectors as wide as the input of one of its matrices."""
    widths = dict.fromkeys(np.shape(array)[0] for array in parts.adapter.named_params().values() if np.ndim(array) == 2)
    return [jax.ShapeDtypeStruct((width,), np.float32) for width in widths][:_MOST_GUESSES]


def _probe_with(parts: ModelParts, row: PyTree) -> Probe | None:
    traced = _trace_if_possible(parts, row)
    if traced is None:
        return None
    jaxpr = traced.trace.traced.jaxpr
    nodes = graph_of(jaxpr).nodes
    if jaxpr.effects or any(node.op == "random_bits" or node.op.endswith("_callback") for node in nodes):
        return None
    try:
        inputs = _encoded_row(row)
        outputs = jax.device_get(compile_program(traced.trace)(traced.weights, _made_up_batch(row)))
    except Exception:
        return None
    arrays = [array for array in jax.tree.leaves(outputs) if jnp.issubdtype(array.dtype, jnp.floating)]
    return Probe(
        inputs=inputs,
        shapes=[list(array.shape) for array in arrays],
        outputs=[_spread_sample(array) for array in arrays],
        is_coarse=any(node.is_inexact and node.type.dtype.itemsize < 4 for node in nodes),
    )


def _can_trace(parts: ModelParts, row: PyTree) -> bool:
    is_too_large = sum(math.prod(spec.shape) for spec in jax.tree.leaves(row)) > _MOST_VALUES_IN_A_ROW
    return not is_too_large and not is_eager() and parts.devices.team.is_alone and parts.adapter.is_initialized


def _trace_if_possible(parts: ModelParts, row: PyTree) -> _Traced | None:
    if not _can_trace(parts, row):
        return None
    blueprint, weights = parts.adapter.split()
    stored = weight_specs(parts.devices, blueprint, weights)
    model = replace(parts.pure_model(blueprint), precision="float32", weight_specs=stored, last_row=None)

    def run(weights: Weights, x: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):  # GPUs and TPUs otherwise round the factors.
            outputs, _ = model(weights, x, StepKeys())
        return outputs

    batch = jax.tree.map(lambda spec: jax.ShapeDtypeStruct((_ROWS, *spec.shape), spec.dtype), row)
    try:
        return _Traced(trace(run, (stored, batch), parts.devices), placed(weights, stored), blueprint.names)
    except Exception:
        return None


def _made_up_batch(row: PyTree) -> PyTree:
    """Return the probe's inputs. Saved models depend on these values, so they must never change."""
    generator = np.random.RandomState(0)  # Unlike `default_rng`, it gives the same numbers in every version of NumPy.

    def made_up(spec: jax.ShapeDtypeStruct) -> np.ndarray:
        values = generator.random_sample((_ROWS, *spec.shape))
        if not jnp.issubdtype(spec.dtype, jnp.inexact):
            return (values > 0.25).astype(spec.dtype)  # Any embedding and any mask takes 0 and 1.
        values[0] = 4 * values[0] - 2  # The other row stays positive, for models that take a logarithm.
        return values.astype(spec.dtype)

    return jax.tree.map(made_up, row)


def _spread_sample(array: np.ndarray) -> list[float]:
    count = min(array.size, _VALUES_KEPT_PER_OUTPUT)
    return array.ravel()[np.arange(count) * array.size // max(count, 1)].astype(float).tolist()
