"""Writing an export as ONNX, which runs without JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.base.extras import import_optional
from fitkit.base.trees import PyTree
from fitkit.errors import CheckpointError
from fitkit.shipping.check import ExportCheck, Trial
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.inputs import Inputs, add_inputs, name_at
from fitkit.shipping.onnx.metadata import metadata_of
from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.shipping.onnx.translate import translate
from fitkit.shipping.package import Package, row_by_row
from fitkit.storage.onnx_file import PRODUCER, write_onnx_file
from fitkit.version import __version__

_GIB = 2**30
# A protobuf message must be under 2 GiB, of which the nodes and the metadata need a little.
_MOST_BYTES_OF_WEIGHTS = 2 * _GIB - 2**24
_ONLY_FATAL_LOGS = 4


def write_onnx(path: Path, package: Package, check: ExportCheck) -> None:
    """Write the package, once its very bytes have passed the check in onnxruntime."""
    onnx = import_optional("onnx", "onnx")
    import_optional("onnxruntime", "onnx")
    refuse_too_many_weights(path, check.parts.adapter.split()[1])

    graph = Graph()
    inputs = add_inputs(graph, package, check)
    result, is_row_by_row = _add_model(graph, inputs)
    outputs = _add_outputs(graph, result)

    model = graph.to_model()
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import))
    model.producer_name = PRODUCER
    model.producer_version = __version__
    onnx.helper.set_model_props(model, metadata_of(package.facts, inputs.described, outputs))
    serialized = model.SerializeToString()
    del graph, model  # Each holds a copy of the weights, and onnxruntime is about to make more.

    _try_out(path, serialized, inputs, is_row_by_row)
    write_onnx_file(path, serialized)


def refuse_too_many_weights(path: Path, weights: PyTree) -> None:
    """Refuse weights that one ONNX file cannot hold. Only their shapes and types are read."""
    floats = [array for array in jax.tree.leaves(weights) if jnp.issubdtype(array.dtype, jnp.floating)]
    size = sum(array.size * max(array.dtype.itemsize, 4) for array in floats)
    if size > _MOST_BYTES_OF_WEIGHTS:
        raise CheckpointError(
            f"{path} was not written: the weights take {size / _GIB:.2f} GiB in ONNX, but an ONNX file is one protobuf "
            "message, which must be under 2 GiB. Export a smaller model or fewer of an ensemble's, or use save.",
            path,
        )


def _add_model(graph: Graph, inputs: Inputs) -> tuple[PyTree, bool]:
    """Return what `translate` does, and whether the model had to be given one row at a time."""
    try:
        return translate(graph, inputs.function, inputs.specs, inputs.values), False
    except NotCovered:
        raise
    except Exception:  # The model needs the number of rows as a Python number, as len(x) does.
        return translate(graph, row_by_row(inputs.function), inputs.specs, inputs.values), True


def _add_outputs(graph: Graph, result: PyTree) -> dict[str, object]:
    """Declare the outputs, and return for each one's name the key in the result under which it lies."""
    keys: dict[str, object] = {}
    for path, output in jax.tree.leaves_with_path(result):
        name = graph.add_output(output.name, name_at(path, "output"), output.dtype, output.shape)
        if not path:
            keys[name] = None
        else:
            keys[name] = path[0].key if isinstance(path[0], jax.tree_util.DictKey) else path[0].idx
    return keys


def _try_out(path: Path, serialized: bytes, inputs: Inputs, is_row_by_row: bool) -> None:
    """Raise a CheckpointError unless the model is valid ONNX, and onnxruntime gives what `predict` does."""
    onnx = import_optional("onnx", "onnx")
    runtime = import_optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_LOGS

    def refusal(error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{path} was not written, since onnxruntime {runtime.__version__} cannot run it: {error}\n"
            'Export to a name that ends in ".jax", which fk.load opens.',
            path,
        )

    try:
        onnx.checker.check_model(serialized)
        session = runtime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Their errors derive from nothing narrower.
        raise refusal(error) from error

    def run(trial: Trial) -> list[np.ndarray]:
        try:
            return session.run(None, inputs.feed(trial))
        except Exception as error:
            raise refusal(error) from error

    inputs.check(run, is_row_by_row=is_row_by_row)
