"""Writing a model as a `jax.export` function, which runs without fitkit and without the model's class."""

from collections.abc import Callable
from pathlib import Path

import jax

from fitkit.base.extras import import_optional
from fitkit.base.trees import PyTree, in_builtin_containers, map_named, named_leaves
from fitkit.data.batch import Rows
from fitkit.data.ragged.array import has_ragged
from fitkit.errors import DataError
from fitkit.feeds.resident import specs_for
from fitkit.losses.sums import count_of
from fitkit.parallel.arrays import put
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.prepared import stored_preparation
from fitkit.step.pure_model import StepKeys
from fitkit.storage.export_file import MARK, write_export

_PLATFORMS = ("cpu", "cuda", "tpu")


def export(parts: ModelParts, path: Path, x: PyTree) -> None:
    """Write the model, with its weights built in, as a function of any number of rows like those of `x`.

    `x` is not standardized yet, since the function does that itself.
    """
    import_optional("flatbuffers", "export")
    if has_ragged(x):
        raise DataError(
            "An export takes rows of one shape, but these differ in length. Give it an example of the length to serve. "
            "To serve padded rows, also make the mask an input, as in {'tokens': tokens, 'mask': mask}."
        )
    blueprint, weights = parts.adapter.split()
    weights = jax.tree.map(lambda array: put(array, None), weights)
    model = parts.pure_model(blueprint, row_count=count_of(x))
    # The file cannot hold the user's own containers, so the function takes tuples and dicts in their place.
    example = specs_for(Rows(in_builtin_containers(x)), 2).x

    def whole_batch(plain_batch: PyTree) -> PyTree:
        leaves = named_leaves("x", plain_batch)
        batch = map_named(lambda name, _: leaves[name], "x", x)
        if parts.vocabulary.rescale_inputs is not None:
            batch = parts.vocabulary.rescale_inputs(batch)
        outputs, _ = parts.objective.outputs(model, weights, batch, StepKeys())
        return outputs

    def one_row(row: PyTree) -> PyTree:
        outputs = whole_batch(jax.tree.map(lambda array: array[None], row))
        return jax.tree.map(lambda array: array[0], outputs)

    def row_by_row(batch: PyTree) -> PyTree:
        return jax.vmap(one_row)(batch)

    jax.eval_shape(whole_batch, example)  # An error that is not about the number of rows is raised here.
    try:
        exported = _for_any_number_of_rows(whole_batch, example)
    except Exception:  # The model needs the number of rows as a Python number, as len(x) does.
        exported = _for_any_number_of_rows(row_by_row, example)
    write_export(path, bytes(exported.serialize()), stored_preparation(parts))


def _for_any_number_of_rows(function: Callable[[PyTree], PyTree], example: PyTree) -> jax.export.Exported:
    # The file has no other place for a format version, or for the JAX that a reader must match or exceed.
    function.__name__ = f"{MARK}1_jax_{jax.__version__.replace('.', '_')}"
    rows = jax.export.symbolic_shape("rows")
    specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), leaf.dtype), example)
    return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(specs)
