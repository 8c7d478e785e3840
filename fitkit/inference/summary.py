"""The table of layers, output shapes and parameter counts that `model.summary(x)` returns."""

from collections import Counter
from collections.abc import Container, Mapping

import jax
import numpy as np

from fitkit.adapters.base import Path, Weights, dotted
from fitkit.base.text import Text, table
from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.feeds.bucketed import first_rows
from fitkit.feeds.resident import specs_for
from fitkit.losses.sums import count_of
from fitkit.runtime.parts import ModelParts
from fitkit.step.pure_model import StepKeys

_HEADER = ("layer", "type", "output", "parameters")


def layer_table(parts: ModelParts, x: PyTree) -> Text:
    """Return a table with a row for each layer that is called or has parameters, and a line of totals below it.

    Args:
        parts: The model, with its objective and its devices.
        x: A batch of inputs. Only its shapes and dtypes are used, since the model is traced and not run.
    """
    with parts.devices.tracing():
        output_shapes, called_types = _trace_layers(parts, x) if parts.adapter.has_outputs else ({}, {})
    layer_types = parts.adapter.layer_types() | called_types
    param_counts = _count_params_by_layer(parts.adapter.param_sizes(), layer_types)

    rows = [("(input)", "", _format_shapes(x), "")]
    never_called = [path for path in param_counts if path not in output_shapes]
    for path in [*never_called, *output_shapes]:
        name = dotted(path) or "(model)"
        rows.append((name, layer_types[path], output_shapes.get(path, ""), f"{param_counts[path]:,}"))

    _, weights = parts.adapter.split()
    other_count = sum(array.size for array in weights.variables)
    megabytes = sum(array.nbytes for array in jax.tree.leaves(weights)) / 1e6
    trained_count = sum(array.size for array in parts.adapter.split(parts.update.trainable)[1].params)
    sizes = f"{param_counts.total():,} parameters, {other_count:,} other values, {megabytes:.3g} MB"
    totals = f"{sizes}; {trained_count:,} trainable parameters"
    return Text(f"{table(_HEADER, rows, align='<<<>')}\n{totals}")


def _trace_layers(parts: ModelParts, x: PyTree) -> tuple[dict[Path, str], dict[Path, str]]:
    """Trace the model in evaluation mode, and return the output shapes and the type name of each layer that it calls.

    Both dicts are keyed by the layer's path, in the order in which the layers first return.
    """
    blueprint, _ = parts.adapter.split()
    row_count = count_of(x)
    input_specs = specs_for(Rows(first_rows(x, 1)), row_count).x
    pure_model = parts.pure_model(blueprint, row_count=row_count)
    output_shapes: dict[Path, str] = {}
    layer_types: dict[Path, str] = {}

    def call_with_checks(weights: Weights, x: PyTree) -> PyTree:
        return parts.objective.outputs(pure_model, weights, x, StepKeys())

    def record_layer(path: Path, type_name: str, outputs: PyTree) -> None:
        layer_types[path] = type_name
        output_shapes[path] = _format_shapes(outputs)

    def call_and_record(weights: Weights, x: PyTree) -> None:
        model = blueprint.build(weights, train=False, stream_keys=jax.random.key)
        with model.watching(record_layer):
            pure_model.call(model, x)

    # The first trace is only for its errors: inputs that do not fit get the same explanation as in `predict`.
    jax.eval_shape(call_with_checks, blueprint.weights, input_specs)
    jax.eval_shape(call_and_record, blueprint.weights, input_specs)
    return output_shapes, layer_types


def _count_params_by_layer(param_sizes: Mapping[Path, int], layers: Container[Path]) -> Counter[Path]:
    """Return the number of parameter values in each layer. A parameter counts for the innermost layer that holds it."""
    counts: Counter[Path] = Counter()
    for path, size in param_sizes.items():
        prefixes_longest_first = (path[:length] for length in range(len(path), -1, -1))
        layer = next(prefix for prefix in prefixes_longest_first if prefix in layers)
        counts[layer] += size
    return counts


def _format_shapes(arrays: PyTree) -> str:
    """Return the shapes of all arrays in a tree, such as "(32, 10), (32,)"."""
    return ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(arrays))
