"""Running a JAX function as an ONNX graph, and comparing that with JAX itself."""

import jax
import numpy as np
import onnx
import onnxruntime

from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.translate import translate


def model_of(function, *arrays):
    graph = Graph()
    names = [graph.add_input(f"x{i}", x.dtype, ["rows", *x.shape[1:]]) for i, x in enumerate(arrays)]
    for output in jax.tree.leaves(translate(graph, lambda batch: function(*batch), arrays, names)):
        graph.add_output(output.name, "y", output.dtype, output.shape)
    model = graph.to_model()
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_same_as_jax(function, *arrays, rtol=1e-4, atol=1e-4, rows_are_independent=False):
    """Compare on all the rows and on one. Where JAX's rows do not affect each other, it compiles only once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_of(function, *arrays).SerializeToString(), options)
    whole = [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*arrays))]
    first_rows = [x[:1] for x in arrays]
    first = [leaf[:1] for leaf in whole] if rows_are_independent else jax.tree.leaves(jax.jit(function)(*first_rows))
    for batch, expected in ((arrays, whole), (first_rows, first)):
        found = session.run(None, {f"x{i}": x for i, x in enumerate(batch)})
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if ours.dtype.kind == "f":
                theirs = np.asarray(theirs, ours.dtype)
                np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=f"output {index}", strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}", strict=True)
