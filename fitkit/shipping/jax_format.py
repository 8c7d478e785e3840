"""Writing an export as a `jax.export` function, which runs without fitkit and without the model's class."""

from pathlib import Path

import jax

from fitkit.base.extras import import_optional
from fitkit.base.trees import PyTree
from fitkit.shipping.check import ExportCheck
from fitkit.shipping.package import BatchFunction, Package, row_by_row
from fitkit.storage.export_file import function_name, write_export

_PLATFORMS = ("cpu", "cuda", "tpu")


def write_jax(path: Path, package: Package, check: ExportCheck) -> None:
    """Write the package, once the very bytes of its function have passed the check."""
    import_optional("flatbuffers", "export")
    is_row_by_row = False
    try:
        exported = _for_any_number_of_rows(package.function, package.example)
    except Exception:  # The model needs the number of rows as a Python number, as len(x) does.
        exported = _for_any_number_of_rows(row_by_row(package.function), package.example)
        is_row_by_row = True
    serialized = exported.serialize()
    read_back = jax.export.deserialize(serialized)
    check(lambda trial: read_back.call(trial.batch), is_row_by_row=is_row_by_row)
    write_export(path, bytes(serialized), package.facts)


def _for_any_number_of_rows(function: BatchFunction, example: PyTree) -> jax.export.Exported:
    def named(batch: PyTree) -> PyTree:
        return function(batch)

    named.__name__ = function_name(jax.__version__)
    rows = jax.export.symbolic_shape("rows")
    specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), leaf.dtype), example)
    return jax.export.export(jax.jit(named), platforms=_PLATFORMS)(specs)
