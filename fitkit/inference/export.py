"""The module as a `jax.export` function that needs neither fitkit nor the module's class."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from fitkit.base.extras import optional
from fitkit.base.files import write_ours
from fitkit.data.batch import Rows
from fitkit.feeds.resident import specs_for
from fitkit.losses.sums import count_of
from fitkit.parallel.arrays import put
from fitkit.step.objective import Forward
from fitkit.step.recipe import Recipe

_MARK = "fitkit_export_v"
_PLATFORMS = ("cpu", "cuda", "tpu")


def export(recipe: Recipe, path: Path, x: Any) -> None:
    optional("flatbuffers", "export")
    blueprint, weights = recipe.adapter.split()
    weights = jax.tree.map(lambda array: put(array, None), weights)
    forward, example = Forward(recipe, blueprint, "", count_of(x)), specs_for(Rows(x), 2).x

    def whole_batch(batch: Any) -> Any:
        return forward.outputs(weights, batch, np.uint32(0), np.uint32(0))[0]

    def row_by_row(batch: Any) -> Any:
        return jax.vmap(
            lambda row: jax.tree.map(lambda output: output[0], whole_batch(jax.tree.map(lambda leaf: leaf[None], row)))
        )(batch)

    def exported(function: Any) -> Any:
        # The file has no other place for a format version, or for the JAX that a reader must match or exceed.
        function.__name__ = f"{_MARK}1_jax_{jax.__version__.replace('.', '_')}"
        rows = jax.export.symbolic_shape("rows")
        spec = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), leaf.dtype), example)
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(spec)

    jax.eval_shape(whole_batch, example)
    try:
        function = exported(whole_batch)
    except Exception:  # The module needs the number of rows as a number, as len(x) does.
        function = exported(row_by_row)
    data = function.serialize()
    write_ours(
        path, "an export of fitkit's", lambda old: _MARK.encode() in old.read_bytes(), lambda new: new.write_bytes(data)
    )
