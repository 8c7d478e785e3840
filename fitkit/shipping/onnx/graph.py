"""Building an ONNX graph, one node at a time. A value in the graph is known by its name."""

import hashlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fitkit.base.extras import import_optional

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

OPSET = 18
IR_VERSION = 8

# The name of a value, or a constant. The empty name leaves out an optional input.
Operand: TypeAlias = str | np.ndarray | np.generic
# Each size is a number, the name of a size such as "rows", or None if it is not known.
DeclaredShape: TypeAlias = Sequence[int | str | None]


@dataclass
class _Shared:
    """What a graph has in common with its subgraphs."""

    names: set[str] = field(default_factory=set)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    constant_names: dict[tuple[object, ...], str] = field(default_factory=dict)
    domains: dict[str, int] = field(default_factory=lambda: {"": OPSET})


class Graph:
    """An ONNX graph under construction.

    Equal constants are stored once, equal nodes are computed once, and whatever no output needs is left out.

    Args:
        parent: The graph around this one, if this is the body of a loop or a branch. It can read the parent's values.
    """

    def __init__(self, parent: "Graph | None" = None) -> None:
        self._onnx = import_optional("onnx", "onnx")
        self._shared: _Shared = parent._shared if parent else _Shared()  # noqa: SLF001
        self._results: ChainMap[object, list[str]] = parent._results.new_child() if parent else ChainMap()  # noqa: SLF001
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []

    def unique_name(self, hint: str) -> str:
        """Return a name that no value has yet. It is `hint` itself if that is free."""
        name = hint
        while name in self._shared.names:
            name = f"{hint}_{next(self._shared.numbers)}"
        self._shared.names.add(name)
        return name

    def add_input(self, hint: str, dtype: DTypeLike, shape: DeclaredShape) -> str:
        """Declare an input, and return its name, which is `hint` if that is free. Text has the dtype `object`."""
        name = self.unique_name(hint)
        self._inputs.append(self._onnx.helper.make_tensor_value_info(name, self.element_type(dtype), shape))
        return name

    def add_output(self, value: Operand, hint: str, dtype: DTypeLike, shape: DeclaredShape) -> str:
        """Declare a value to be an output, and return the output's name, which is `hint` if that is free."""
        name = self.unique_name(hint)
        self._add(self._onnx.helper.make_node("Identity", [self._name_of(value)], []), [name])
        self._outputs.append(self._onnx.helper.make_tensor_value_info(name, self.element_type(dtype), shape))
        return name

    def constant(self, array: np.ndarray | np.generic) -> str:
        """Return the name of a constant that holds this array."""
        array = np.asarray(array)
        if array.dtype.kind in "OU":
            array = array.astype(object)
            contents: object = tuple(array.flat)
        else:
            contents = hashlib.sha256(array.tobytes()).digest()
        key = (array.dtype, array.shape, contents)
        if key not in self._shared.constant_names:
            name = self._internal_name("constant")
            self._shared.constant_names[key] = name
            self._shared.constants[name] = array
        return self._shared.constant_names[key]

    def node(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """Add an operator that has one result, and return the name of that."""
        return self.node_with_results(op, 1, *operands, **attributes)[0]

    def node_with_results(self, op: str, count: int, *operands: Operand, **attributes: Any) -> list[str]:
        """Add an operator that has `count` results, and return their names.

        An attribute may be a `Graph` or an array. `domain=` names an operator set that `use_domain` has declared.
        `name=` is the node's name, which a runtime's errors give.
        """
        attributes = {name: self._attribute(value) for name, value in attributes.items()}
        node = self._onnx.helper.make_node(op, [self._name_of(operand) for operand in operands], [], **attributes)
        key = (node.SerializeToString(), count)
        if key not in self._results:
            self._results[key] = [self._internal_name(op) for _ in range(count)]
            self._add(node, self._results[key])
        return list(self._results[key])

    def cast(self, value: Operand, dtype: DTypeLike) -> str:
        """Return the name of a value after its conversion to `dtype`."""
        return self.node("Cast", value, to=self.element_type(dtype))

    def element_type(self, dtype: DTypeLike) -> int:
        """Return ONNX's number for a dtype."""
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def use_domain(self, domain: str, version: int) -> None:
        """Declare a further operator set, such as "ai.onnx.ml"."""
        self._shared.domains[domain] = version

    def to_model(self, name: str = "model") -> "ModelProto":
        """Return the finished model."""
        helper = self._onnx.helper
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._shared.domains.items()]
        model = helper.make_model(self.to_proto(name), opset_imports=opsets, ir_version=IR_VERSION)
        needed = {name for node in model.graph.node for name in _names_read_by(node)}
        for constant_name, array in self._shared.constants.items():
            if constant_name in needed:
                model.graph.initializer.append(self._tensor(array, constant_name))
        return model

    def to_proto(self, name: str) -> "GraphProto":
        """Return the nodes that the outputs need, as a graph without the constants."""
        needed = {output.name for output in self._outputs}
        nodes = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(_names_read_by(node))
        return self._onnx.helper.make_graph(nodes[::-1], name, self._inputs, self._outputs)

    def _add(self, node: "NodeProto", results: list[str]) -> None:
        node.output.extend(results)
        # onnxruntime names the nodes that it merges after these, and needs them to differ.
        node.name = self.unique_name(node.name) if node.name else results[0]
        self._nodes.append(node)

    def _tensor(self, array: np.ndarray, name: str = "") -> "TensorProto":
        if array.dtype.name != "bfloat16":
            return self._onnx.numpy_helper.from_array(array, name)
        tensor = self._onnx.numpy_helper.from_array(array.view(np.uint16), name)  # Older versions know no bfloat16.
        tensor.data_type = tensor.BFLOAT16
        return tensor

    def _internal_name(self, kind: str) -> str:
        return self.unique_name(f"_{kind}_{next(self._shared.numbers)}")

    def _name_of(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self.constant(operand)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return value.to_proto(self._internal_name("body"))
        return self._tensor(value) if isinstance(value, np.ndarray) else value


def _names_read_by(node: "NodeProto") -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read_by(inner)
