"""The table that `model.summary(x)` gives."""

import sys
from collections import Counter
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from fitkit.engine import modes
from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.forward import Forward, count_of
from fitkit.engine.placement import specs_for
from fitkit.engine.recipe import Recipe, Rows
from fitkit.text import Text, table


def _output_shapes(recipe: Recipe, x: Any) -> tuple[dict[Any, str], dict[Any, str]]:
    """Watch each layer's `__call__` return during an abstract run, which leaves the classes untouched."""
    blueprint, _ = take_apart(recipe.module)
    specs = (blueprint.weights, specs_for(Rows(x), count_of(x)).x)
    checked = Forward(recipe, blueprint, "", count_of(x))
    jax.eval_shape(lambda weights, x: checked.outputs(weights, x, 0, 0), *specs)
    shapes: dict[Any, str] = {}
    linen_kinds: dict[Any, str] = {}

    def run(weights: Weights, x: Any) -> None:
        module = blueprint.build(weights, False, jax.random.key)
        paths = {id(layer): path for path, layer in modes.layers(module)}

        def watch(frame: Any, event: str, result: Any) -> None:
            if event != "return" or frame.f_code.co_name != "__call__":
                return
            path = paths.get(id(layer := frame.f_locals.get("self")))
            if isinstance(layer, linen.Module):
                path = ("params", *layer.path) if layer.path else ()
                linen_kinds[path] = type(layer).__name__
            if path is not None:
                shapes[path] = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(result))

        previous = sys.getprofile()
        sys.setprofile(watch)
        try:
            modes.call(module, x, False, lambda: jax.random.key(0), None, recipe.forward)
        finally:
            sys.setprofile(previous if callable(previous) else None)

    jax.eval_shape(run, *specs)
    return shapes, linen_kinds


def overview(recipe: Recipe, x: Any) -> Text:
    shapes, linen_kinds = _output_shapes(recipe, x)
    kinds = {path: type(layer).__name__ for path, layer in modes.layers(recipe.module)} | linen_kinds
    counts: Counter[tuple[Any, ...]] = Counter()
    for path, variable in nnx.to_flat_state(nnx.state(recipe.module, nnx.Param)):
        owner = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in kinds)
        counts[owner] += sum(np.size(leaf) for leaf in jax.tree.leaves(variable))
    paths = [*(path for path in counts if path not in shapes), *shapes]
    rows = [
        (".".join(map(str, path)) or "(model)", kinds[path], shapes.get(path, ""), f"{counts[path]:,}")
        for path in paths
    ]
    _, weights = take_apart(recipe.module)
    others = sum(array.size for array in weights.variables)
    size = sum(array.nbytes for array in jax.tree.leaves(weights))
    layers = table(
        ("layer", "type", "output", "parameters"),
        [("(input)", "", ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(x)), ""), *rows],
        "<<<>",
    )
    return Text(f"{layers}\n{counts.total():,} parameters, {others:,} other values, {size / 1e6:.3g} MB")
