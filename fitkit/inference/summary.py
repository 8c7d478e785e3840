"""The table that `model.summary(x)` gives."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Weights, dotted
from fitkit.base.text import Text, table
from fitkit.data.batch import Rows
from fitkit.feeds.resident import specs_for
from fitkit.losses.sums import count_of
from fitkit.runtime.parts import ModelParts
from fitkit.step.pure_model import StepKeys


def _output_shapes(parts: ModelParts, x: Any) -> tuple[dict[Any, str], dict[Any, str]]:
    """The output shapes and the type of each layer that an abstract run calls."""
    blueprint, _ = parts.adapter.split()
    specs = (blueprint.weights, specs_for(Rows(x), count_of(x)).x)
    checked = parts.pure_model(blueprint, row_count=count_of(x))
    jax.eval_shape(lambda weights, x: parts.objective.outputs(checked, weights, x, StepKeys()), *specs)
    shapes: dict[Any, str] = {}
    kinds: dict[Any, str] = {}

    def run(weights: Weights, x: Any) -> None:
        model = blueprint.build(weights, False, jax.random.key)

        def see(path: Any, kind: str, result: Any) -> None:
            kinds[path], shapes[path] = kind, ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(result))

        with model.watching(see):
            model.call(x)

    jax.eval_shape(run, *specs)
    return shapes, kinds


def layer_table(parts: ModelParts, x: Any) -> Text:
    with parts.devices.tracing():
        shapes, called = _output_shapes(parts, x)
    kinds = parts.adapter.layer_types() | called
    counts: Counter[tuple[Any, ...]] = Counter()
    for path, count in parts.adapter.param_sizes().items():
        owner = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in kinds)
        counts[owner] += count
    paths = [*(path for path in counts if path not in shapes), *shapes]
    rows = [(dotted(path) or "(model)", kinds[path], shapes.get(path, ""), f"{counts[path]:,}") for path in paths]
    _, weights = parts.adapter.split()
    others = sum(array.size for array in weights.variables)
    size = sum(array.nbytes for array in jax.tree.leaves(weights))
    layers = table(
        ("layer", "type", "output", "parameters"),
        [("(input)", "", ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(x)), ""), *rows],
        "<<<>",
    )
    return Text(f"{layers}\n{counts.total():,} parameters, {others:,} other values, {size / 1e6:.3g} MB")
