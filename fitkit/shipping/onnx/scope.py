"""Walking through a jaxpr: each equation is computed now if it is constant, and otherwise handed to its rule."""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fitkit import compat
from fitkit.shipping.onnx.folding import MOST_FOLDED, folded
from fitkit.shipping.onnx.graph import Graph, Operand
from fitkit.shipping.onnx.refusal import NotCovered, is_random
from fitkit.shipping.onnx.uses import RETURNED, UNUSED, Uses, uses_in
from fitkit.shipping.onnx.values import Shape, Size, Value, is_static, working_dtype
from fitkit.tracing.jaxpr import AnyJaxpr, ArrayType, Atom, constants_of, open_jaxpr

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


@dataclass(frozen=True)
class Operation:
    """One use of a primitive.

    Attributes:
        name: The primitive's name.
        params: Its parameters.
        results: The shape and dtype of each result.
        uses: For each result, the primitives that read it.
    """

    name: str
    params: dict[str, Any]
    results: list[ArrayType]
    uses: list[Uses]

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first result."""
        return self.results[0].dtype


# A rule is called with a scope, an operation and its operands. It returns the result or a list of the results, each as
# a `Value` or as the name of a value that has the whole shape. Operands and results that nothing reads may be None.
Rule: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Scope:
    """A graph or a subgraph that a jaxpr is being written into.

    Attributes:
        graph: Where the nodes go.
        rows: The name of the vector that holds the number of rows.
        rules: The rule for each primitive, by name.
    """

    graph: Graph
    rows: str
    rules: Mapping[str, Rule]

    def nested(self) -> "Scope":
        """Return the scope of a new body of a loop or a branch."""
        return Scope(Graph(self.graph), self.rows, self.rules)

    def evaluate(self, traced: AnyJaxpr, inputs: Sequence[Any], uses: Sequence[Uses] | None = None) -> list[Any]:
        """Add a jaxpr, and return the `Value` of each result, or None where `uses` says that nothing reads it."""
        jaxpr = open_jaxpr(traced)
        uses = [RETURNED] * len(jaxpr.outvars) if uses is None else uses
        needed = uses_in(traced, uses)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, constants_of(traced), strict=True):
            values[var] = _constant(array, var.aval) if var in needed else None

        def read(atom: Atom) -> Value | None:
            return _constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values.get(atom)

        for equation in jaxpr.eqns:
            of_results = [needed.get(var, UNUSED) for var in equation.outvars]
            if any(of_results):
                try:
                    results = self._results_of(equation, [read(atom) for atom in equation.invars], of_results)
                except NotCovered as error:
                    error.equations.append(equation)
                    raise
                values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) if used else None for atom, used in zip(jaxpr.outvars, uses, strict=True)]

    def apply(self, function: Callable[..., Any], *operands: Value) -> Any:
        """Add a JAX function of these operands, so that a rule can be written in terms of simpler operations."""
        specs = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            traced, result = jax.make_jaxpr(function, return_shape=True)(*specs)
        try:
            return jax.tree.unflatten(jax.tree.structure(result), self.evaluate(traced, operands))
        except NotCovered as error:
            raise NotCovered(error.condition) from None  # It is the rule's own operation that the user knows.

    def node(self, op: str, *operands: Value | Operand, **attributes: Any) -> str:
        """Add an operator that has one result, and return the name of that."""
        inputs = [self.name_of(operand) if isinstance(operand, Value) else operand for operand in operands]
        return self.graph.node(op, *inputs, **attributes)

    def name_of(self, value: Value) -> str:
        """Return the name of a value, broadcast to its whole shape."""
        if value.compact_shape == value.shape:
            return self.compact_name_of(value)
        if value.array is not None and value.array.size <= MOST_FOLDED:
            return self.compact_name_of(Value.constant(value.array))
        return self.node("Expand", self.compact_name_of(value), self.sizes(value.shape))

    def compact_name_of(self, value: Value) -> str:
        """Return the name of a value as it is before broadcasting."""
        if isinstance(value.source, str):
            return value.source
        dtype = working_dtype(value.dtype)
        if value.source.size > MOST_FOLDED and value.dtype in (np.float16, jnp.bfloat16, np.int8, np.uint8):
            return self.graph.cast(value.source, dtype)  # Narrow weights stay narrow in the file.
        return self.graph.constant(value.source.astype(dtype, copy=False))

    def cast(self, value: Value, dtype: Any) -> Value:
        """Return a value in another dtype, which must be able to hold its numbers."""
        source: Any = value.source
        if isinstance(source, str) or (source.size > MOST_FOLDED and value.dtype != dtype):
            source = self.compact_name_of(value)
            if working_dtype(value.dtype) != working_dtype(dtype):
                source = self.graph.cast(source, working_dtype(dtype))
        else:
            source = source.astype(dtype, copy=False)
        return Value(source, value.shape, np.dtype(dtype), value.compact_shape)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        """Return a value in another shape."""
        shape = tuple(shape)
        if shape == value.shape:
            return value
        if value.array is not None and value.source.size == value.array.size:  # type: ignore[union-attr]
            return Value.constant(value.array.reshape(shape))
        target = list(shape)
        symbolic = [axis for axis, size in enumerate(shape) if not is_static([size])]
        if len(symbolic) == 1 and 0 not in shape:
            target[symbolic[0]] = -1
        options = {"allowzero": 1} if 0 in shape else {}
        return Value.named(self.node("Reshape", value, self.sizes(target), **options), shape, value.dtype)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        """Return a value with its axes in another order."""
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return value
        shape = [value.shape[axis] for axis in order]
        return Value.named(self.node("Transpose", value, perm=order), shape, value.dtype)

    def sizes(self, sizes: Sequence[Size]) -> Operand:
        """Return a vector of sizes or axes. Those that depend on the number of rows are computed from it."""
        if is_static(sizes):
            return np.array(sizes, np.int64)
        parts = [self._size(ast.parse(str(size).replace("^", "**"), mode="eval").body) for size in sizes]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def _size(self, term: ast.expr) -> Operand:
        """Compute a symbolic size from its text, such as "floordiv(rows + 1, 2)". JAX shows it in no other form."""
        match term:
            case ast.Constant(number):
                return np.array([number], np.int64)
            case ast.Name():
                return self.rows
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.BinOp(left, operator, right):
                return self.node(_SIZE_OPERATORS[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                remainder = self.node("Mod", self._size(left), self._size(right))
                return self.node("Div", self.node("Sub", self._size(left), remainder), self._size(right))
            case ast.Call(ast.Name("mod" | "max" | "min" as function), [left, right]):
                return self.node(function.capitalize(), self._size(left), self._size(right))
        raise NotCovered(f"with the size {ast.unparse(term)}")

    def _results_of(self, equation: core.JaxprEqn, operands: list[Any], uses: list[Uses]) -> list[Value | None]:
        name = equation.primitive.name
        types: list[ArrayType] = [var.aval for var in equation.outvars]
        if all(map(_is_key, types)):
            return [_constant(None, like) for like in types]
        if is_random(name):
            raise NotCovered
        if (expand := compat.expansion(equation)) is not None:
            return list(self.apply(expand, *operands))
        constants = folded(equation, operands, has_rule=name in self.rules)
        if constants is not None:
            return list(constants)
        if name not in self.rules:
            raise NotCovered
        if len(types) == 1 and is_static(types[0].shape) and math.prod(types[0].shape) == 0:
            return [Value.zeros(types[0].shape, types[0].dtype)]
        results = self.rules[name](self, Operation(name, equation.params, types, uses), *operands)
        results = results if equation.primitive.multiple_results else [results]
        pairs = zip(results, types, strict=True)
        return [Value.of(result, like) if isinstance(result, str) else result for result, like in pairs]


def _constant(array: Any, like: ArrayType) -> Value:
    if _is_key(like):  # No key is ever read, since the operation that draws from it is refused.
        return Value.zeros(like.shape, np.uint32)
    return Value.constant(array, like.dtype)


def _is_key(like: ArrayType) -> bool:
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
