"""Adding a JAX function to an ONNX graph, for any number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from fitkit.base.trees import PyTree
from fitkit.shipping.onnx.graph import Graph
from fitkit.shipping.onnx.rules import RULES
from fitkit.shipping.onnx.scope import Scope
from fitkit.shipping.onnx.values import ROWS, Value, working_dtype


@dataclass(frozen=True)
class Output:
    """One array that a translated function returns.

    Attributes:
        name: The name of its value in the graph.
        shape: Its shape, in which a size that depends on the number of rows is text, such as "rows" or "2*rows".
        dtype: Its dtype in the graph. That is JAX's, except that 16-bit floats are float32.
    """

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype


def translate(graph: Graph, function: Callable[[PyTree], PyTree], specs: PyTree, names: PyTree) -> PyTree:
    """Add the nodes that compute `function(batch)`, and return its result with an `Output` in place of each array.

    Args:
        graph: The graph to add to. Its inputs and outputs are for the caller to declare.
        function: A pure function of one batch. The arrays that it closes over become constants.
        specs: The shape and dtype of each array of a batch. The first axis holds the rows, and its size is ignored.
        names: The names of the values in `graph` that hold these arrays, with these dtypes, in the same order.

    Raises:
        NotCovered: If an output needs an operation that has no translation.
    """
    (rows,) = jax.export.symbolic_shape(ROWS)
    batch = jax.tree.map(lambda spec: jax.ShapeDtypeStruct((rows, *spec.shape[1:]), spec.dtype), specs)
    # A new function is traced anew, whereas JAX would remember the weights that an old one closed over.
    traced, result = jax.make_jaxpr(lambda batch: function(batch), return_shape=True)(batch)

    input_names = jax.tree.leaves(names)
    scope = Scope(graph, graph.node("Shape", input_names[0], end=1), RULES)
    inputs = []
    for name, spec, aval in zip(input_names, jax.tree.leaves(specs), traced.in_avals, strict=True):
        dtype = working_dtype(aval.dtype)
        inputs.append(Value.of(name if spec.dtype == dtype else graph.cast(name, dtype), aval))
    outputs = [_output(scope, value) for value in scope.evaluate(traced, inputs)]
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _output(scope: Scope, value: Value) -> Output:
    name = scope.name_of(value)
    dtype = working_dtype(value.dtype)
    if dtype.kind == "i" and dtype != value.dtype:
        dtype = value.dtype
        name = scope.graph.cast(name, dtype)
    shape = tuple(str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in value.shape)
    return Output(name, shape, dtype)
