"""The table that `model.summary(x)` gives."""

import sys
from collections import Counter
from typing import Any

import jax
import numpy as np
from flax import nnx

from fitkit.engine import modes
from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.forward import Forward, Rows
from fitkit.engine.placement import specs_for
from fitkit.engine.recipe import Recipe
from fitkit.text import Text, table


def _output_shapes(recipe: Recipe, x: np.ndarray) -> dict[tuple[Any, ...], str]:
    """Watch each layer's `__call__` return during an abstract run, which leaves the classes untouched."""
    blueprint, _ = take_apart(recipe.module)
    specs = (blueprint.weights, specs_for(Rows(x), len(x)).x)
    checked = Forward(recipe, blueprint, "", len(x))
    jax.eval_shape(lambda weights, x: checked.outputs(weights, x, 0, 0), *specs)
    shapes: dict[tuple[Any, ...], str] = {}

    def run(weights: Weights, x: Any) -> None:
        module = blueprint.build(weights, False, jax.random.key)
        paths = {id(layer): path for path, layer in modes.layers(module)}

        def watch(frame: Any, event: str, result: Any) -> None:
            is_call = event == "return" and frame.f_code.co_name == "__call__"
            if is_call and (path := paths.get(id(frame.f_locals.get("self")))) is not None:
                shapes[path] = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(result))

        previous = sys.getprofile()
        sys.setprofile(watch)
        try:
            modes.call(module, x, False, lambda: jax.random.key(0))
        finally:
            sys.setprofile(previous if callable(previous) else None)

    jax.eval_shape(run, *specs)
    return shapes


def overview(recipe: Recipe, x: np.ndarray) -> Text:
    shapes = _output_shapes(recipe, x)
    kinds = {path: type(layer).__name__ for path, layer in modes.layers(recipe.module)}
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
    layers = table(("layer", "type", "output", "parameters"), [("(input)", "", x.shape, ""), *rows], "<<<>")
    return Text(f"{layers}\n{counts.total():,} parameters, {others:,} other values, {size / 1e6:.3g} MB")
