"""Following the rows of a batch through a trace, to learn whether one row's result depends on the other rows.

Each value gets a `Flow`: the axes along which it runs over the rows, and how it has combined them so far. What cannot
be followed is `UNKNOWN`, and never taken for a dependence, since a warning must not rest on a guess.
"""

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from fitkit.tracing.dataflow import Graph, Node, descendants


class Mixing(enum.IntEnum):
    """How a value combines the rows of a batch. A sum of two values has the later of their kinds."""

    NONE = enum.auto()  # Each entry comes from its own row.
    MEAN = enum.auto()  # It is a mean over the rows, perhaps added to each row's own value.
    SUM = enum.auto()  # It is a sum over the rows, which grows with the batch.
    RATIO = enum.auto()  # It is one such total divided by another, as a masked mean is.
    POOLED = enum.auto()  # It is any other function of totals, such as the root of a mean, or it is a maximum.
    UNKNOWN = enum.auto()
    MIXED = enum.auto()  # A row's entry depends on other rows, as after a softmax over the batch.


class RowAxis(NamedTuple):
    """An axis that runs over the rows. Its entry i belongs to row `i // stride % rows`, as after a reshape."""

    axis: int
    stride: int = 1


class Flow(NamedTuple):
    """How a value depends on the rows. One with two row axes has an entry for every pair of rows."""

    mixing: Mixing
    axes: frozenset[RowAxis] = frozenset()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNKNOWN = Flow(Mixing.UNKNOWN)
_MIXED = Flow(Mixing.MIXED)

# The operations that act on each entry alone. The first kind keeps a mean a mean.
_LINEAR = _names(
    "add add_any sub neg convert_element_type copy stop_gradient reduce_precision real imag conj name reshard "
    "sharding_constraint"
)
ELEMENTWISE = _LINEAR | _names(
    "mul div rem pow integer_pow square sqrt rsqrt cbrt abs sign floor ceil round max min clamp exp exp2 expm1 log "
    "log1p logistic tanh sinh cosh asinh acosh atanh sin cos tan asin acos atan atan2 erf erfc erf_inv lgamma digamma "
    "is_finite eq ne lt le gt ge and or xor not select_n complex nextafter shift_left shift_right_logical "
    "shift_right_arithmetic"
)
REDUCTIONS = _names("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin")
CUMULATIVE = _names("cumsum cumprod cummax cummin cumlogsumexp")
WINDOWS = _names("reduce_window reduce_window_sum reduce_window_max reduce_window_min")
# A loop's carried values settle within two passes, and a further one serves a loop within a loop.
_PASSES_OVER_LOOPS = 3


def follow_rows(
    graph: Graph, batch: Sequence[Node], *, moves_mix: bool = False, per_size: Collection[Node] = ()
) -> dict[Node, Flow]:
    """Return the flow of each value that is computed from the batch. A batch of one row shows nothing.

    Args:
        graph: The program.
        batch: The values that have one entry for each row on their first axis.
        moves_mix: Whether sorting, shifting or slicing the rows counts as mixing them. A loss does that to compare
            rows. A model may do it to send them to experts or into chunks, and put them back afterwards.
        per_size: The values that have the number of rows as a factor or divisor. They tell a mean from a sum.
    """
    follower = _Follower(batch[0].shape[0], _MIXED if moves_mix else _UNKNOWN, per_size)
    flows = follower.flows
    if follower.rows < 2:
        return dict.fromkeys(graph.nodes, _UNKNOWN)
    flows.update(dict.fromkeys(batch, Flow(Mixing.NONE, frozenset({RowAxis(0)}))))
    has_loop = any(node.op == "merge" and len(node.inputs) > 1 for node in graph.nodes)
    for _ in range(_PASSES_OVER_LOOPS if has_loop else 1):
        for node in graph.nodes:
            if not flows.keys().isdisjoint(node.inputs) and (flow := follower.flow_of(node)):
                flows[node] = flow
    return flows


def carried_across_rows(graph: Graph, flows: Mapping[Node, Flow]) -> set[Node]:
    """Return the values that a scan over the rows hands from each row to the next, as a recurrent layer would."""
    merges = [node for node in graph.nodes if node.op == "merge" and node.params]
    carried = set()
    for row in merges:
        whole = row.inputs[0]
        if len(row.shape) < len(whole.shape) and whole in flows and _runs_along(flows[whole], [0]):
            reached = descendants(graph, [row])
            carried |= {node for node in merges if node.params is row.params and len(node.inputs) > 1} & reached
    return carried


class _Follower:
    """Computes the flow of a value from the flows of its operands. A value with no flow does not depend on the rows."""

    def __init__(self, rows: int, after_a_move: Flow, per_size: Collection[Node]) -> None:
        self.rows = rows
        self.flows: dict[Node, Flow] = {}
        self._after_a_move = after_a_move
        self._per_size = per_size

    def flow_of(self, node: Node) -> Flow | None:
        operands = [self.flows.get(operand) for operand in node.inputs]
        if node.op == "custom_derivative":
            return operands[0]
        if node.op == "merge":
            return self._merge(node)
        if node.op.startswith("ragged_dot"):  # Its groups are counted over the batch, but each row is on its own.
            return _UNKNOWN
        if _MIXED in operands or _UNKNOWN in operands:
            return _MIXED if _MIXED in operands else _UNKNOWN
        if node.op in ELEMENTWISE:
            return self._elementwise(node, operands)
        if node.op == "dot_general":
            return self._product(node, operands)
        if node.op == "gather":
            return self._gather(node, *operands)
        if node.op in ("concatenate", "stack"):
            return self._join(node, operands)
        if node.op == "sort" or node.op.startswith(("scatter", "dynamic_update_slice")):
            return self._rewrite_entries(node, operands)
        if operands[0] is None or any(operands[1:]):
            return _UNKNOWN
        return self._of_first_operand(node, operands[0])

    def _of_first_operand(self, node: Node, flow: Flow) -> Flow | None:
        """Return the flow after an operation of which only the first operand depends on the rows."""
        op = node.op
        params = node.params
        before = node.inputs[0].shape
        if op == "broadcast_in_dim":
            return _moved(flow, lambda axis: params["broadcast_dimensions"][axis])
        if op == "tile":
            return flow
        if op == "transpose":
            return _moved(flow, list(params["permutation"]).index)
        if op == "squeeze":
            return _without_axes(flow, params["dimensions"])
        if op == "reshape":
            return self._reshape(flow, before, node.shape) if params["dimensions"] is None else _UNKNOWN
        if op in REDUCTIONS:
            return self._reduce(op, flow, params["axes"], is_scaled=node.inputs[0] in self._per_size)
        if op == "conv_general_dilated":
            numbers = params["dimension_numbers"]
            is_batched = all(axis == numbers.lhs_spec[0] for axis, _ in flow.axes) and params["batch_group_count"] == 1
            return _moved(flow, lambda _: numbers.out_spec[0]) if is_batched else _UNKNOWN
        if op == "unstack":
            return _UNKNOWN if _runs_along(flow, [params["axis"]]) else _without_axes(flow, [params["axis"]])
        if op in ("slice", "dynamic_slice", "split", "pad"):
            return self._cut(node, flow)
        if op == "rev":
            return self._after_a_move if _runs_along(flow, params["dimensions"]) else flow
        if op in CUMULATIVE:
            # A running count of whole numbers is how a model finds each row's place in a buffer.
            across_rows = _MIXED if node.is_inexact else self._after_a_move
            return across_rows if _runs_along(flow, [params["axis"]]) else _nonlinear(flow)
        if op == "top_k":
            axis = params.get("axis", -1) % len(before)
            return self._after_a_move if _runs_along(flow, [axis]) else _nonlinear(flow)
        if op in WINDOWS:
            wide_axes = [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
            return _MIXED if _runs_along(flow, wide_axes) else _nonlinear(flow)
        if op == "fft":
            transformed_axes = range(len(before) - len(params["fft_lengths"]), len(before))
            return _MIXED if _runs_along(flow, transformed_axes) else flow
        return _UNKNOWN

    def _elementwise(self, node: Node, operands: list[Flow | None]) -> Flow:
        flows = [flow for flow in operands if flow]
        if all(flow.mixing is Mixing.NONE for flow in flows):
            return _added(flows)
        if node.op == "sub" and node.inputs[1].source().op == "reduce_max":
            return _UNKNOWN  # The batch's maximum cancels out of a softmax that it has made stable.
        cases = [flow for flow in operands[1:] if flow]
        if node.op == "select_n" and operands[0] and not operands[0].axes and len(cases) == 1:
            return cases[0]  # A constant stands in for it only where a guard on a total fails, as for NaN.
        if node.op in _LINEAR or (node.op == "select_n" and operands[0] is None):
            return _added(flows)
        is_scaled = len(flows) == 1 and (node.op == "mul" or (node.op == "div" and operands[1] is None))
        if is_scaled:
            factor = node.inputs[operands.index(None)]
            if factor not in self._per_size:
                return flows[0]
            return flows[0]._replace(mixing=Mixing.MEAN) if flows[0].mixing is Mixing.SUM else _UNKNOWN
        combined = _nonlinear(_added(flows))
        is_ratio = node.op == "div" and len(flows) == 2 and flows[0].mixing in (Mixing.MEAN, Mixing.SUM)
        return Flow(Mixing.RATIO) if is_ratio and combined.mixing is Mixing.POOLED else combined

    def _reduce(self, op: str, flow: Flow, axes: Collection[int], *, is_scaled: bool) -> Flow | None:
        if not _runs_along(flow, axes):
            return _without_axes(flow if op == "reduce_sum" else _nonlinear(flow), axes)
        if op in ("reduce_and", "reduce_or"):  # This is nearly always a guard, such as one against NaN.
            return None
        if len(flow.axes) > 1:
            return _MIXED
        if op != "reduce_sum":
            return Flow(Mixing.POOLED)
        return Flow(Mixing.MEAN if is_scaled else Mixing.SUM)

    def _product(self, node: Node, operands: list[Flow | None]) -> Flow | None:
        """Treat a matrix product as the product of each two entries, summed over further axes at the end."""
        contracted, batched = node.params["dimension_numbers"]
        summed_axes = range(len(node.shape), len(node.shape) + len(contracted[0]))
        next_free_axis = len(batched[0])
        factors = []
        for side, (operand, flow) in enumerate(zip(node.inputs, operands, strict=True)):
            places = {axis: place for place, axis in enumerate(batched[side])}
            places |= dict(zip(contracted[side], summed_axes, strict=True))
            for axis in range(len(operand.shape)):
                if axis not in places:
                    places[axis] = next_free_axis
                    next_free_axis += 1
            if flow:
                factors.append(_moved(flow, places.__getitem__))
        product = factors[0] if len(factors) == 1 else _nonlinear(_added(factors))
        is_scaled = any(operand in self._per_size for operand in node.inputs)
        return self._reduce("reduce_sum", product, summed_axes, is_scaled=is_scaled)

    def _reshape(self, flow: Flow, before: Sequence[int], after: Sequence[int]) -> Flow:
        axes = set()
        for old_axis, stride in flow.axes:
            flat_stride = stride * max(1, math.prod(before[old_axis + 1 :]))
            for axis in range(len(after)):
                inner_size = max(1, math.prod(after[axis + 1 :]))
                holds_all_rows = (inner_size * after[axis]) % (flat_stride * self.rows) == 0
                if holds_all_rows and flat_stride % inner_size == 0:
                    axes.add(RowAxis(axis, flat_stride // inner_size))
                    break
            else:
                return _UNKNOWN
        return Flow(flow.mixing, frozenset(axes))

    def _cut(self, node: Node, flow: Flow) -> Flow:
        """Return the flow after slicing or padding. Batches that were concatenated may be taken apart again."""
        for axis, stride in flow.axes:
            old_size = node.inputs[0].shape[axis]
            new_size = node.shape[axis]
            if node.op == "pad":
                if any(node.params["padding_config"][axis]):
                    return _UNKNOWN
            elif new_size % (stride * self.rows):
                # One row's entry is how a value that all rows share is read. Chunks of tokens are joined again.
                return self._after_a_move if new_size > 1 and old_size == self.rows else _UNKNOWN
            elif node.params.get("strides") and node.params["strides"][axis] > 1:
                return _UNKNOWN
        return flow

    def _join(self, node: Node, operands: list[Flow | None]) -> Flow:
        flow = _added([flow for flow in operands if flow])
        if node.op == "stack":
            return _moved(flow, lambda axis: axis + (axis >= node.params["axis"]))
        for axis, stride in flow.axes:
            is_ragged = any(operand.shape[axis] % (stride * self.rows) for operand in node.inputs)
            if axis == node.params["dimension"] and is_ragged:
                return _UNKNOWN
        return flow

    def _gather(self, node: Node, table: Flow | None, indices: Flow | None) -> Flow:
        numbers = node.params["dimension_numbers"]
        index_axes = [axis for axis in range(len(node.shape)) if axis not in numbers.offset_dims]
        flows = []
        if indices:
            if _runs_along(indices, [len(index_axes)]):
                return _UNKNOWN
            flows.append(_nonlinear(_moved(indices, index_axes.__getitem__)))
        if table:
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            kept = [axis for axis in range(len(node.inputs[0].shape)) if axis not in dropped]
            places = dict(zip(kept, numbers.offset_dims, strict=True))
            for axis, index_axis in zip(
                numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
            ):
                places[axis] = index_axes[index_axis]
            if not _runs_along(table, numbers.start_index_map) and all(axis in places for axis, _ in table.axes):
                flows.append(_moved(table, places.__getitem__))
            elif not indices or len(table.axes) > 1 or table.mixing is not Mixing.NONE:
                return _UNKNOWN
            # Otherwise each row is taken to look up its own entry, as in `logits[arange(n), labels]`.
        return _added(flows)

    def _rewrite_entries(self, node: Node, operands: list[Flow | None]) -> Flow:
        """Return the flow after a sort, or after some entries of the first operand were set."""
        flows = [flow for flow in operands if flow]
        if node.op == "sort":
            flow = _nonlinear(_added(flows))
            return self._after_a_move if _runs_along(flow, [node.params["dimension"]]) else flow
        if operands[0] is None or any(flow.mixing is not Mixing.NONE for flow in flows):
            return _UNKNOWN
        return operands[0]

    def _merge(self, node: Node) -> Flow:
        """Return the flow of a value of a loop or a branch. A scan slices its inputs, and stacks its results."""
        if not node.shape:  # A number that steers a loop, such as a solver's step size, hardly changes its result.
            return _UNKNOWN
        flows = []
        for operand in node.inputs:
            flow = self.flows.get(operand)
            added_axes = len(node.shape) - len(operand.shape)
            if flow is None:
                continue
            if flow != _MIXED and (flow.mixing is not Mixing.NONE or (added_axes < 0 and _runs_along(flow, [0]))):
                return _UNKNOWN
            flows.append(Flow(flow.mixing, frozenset(RowAxis(axis + added_axes, stride) for axis, stride in flow.axes)))
        return _added(flows)


def _added(flows: Sequence[Flow]) -> Flow:
    """Return the flow of a sum of values of one shape."""
    mixing = max(flow.mixing for flow in flows)
    axes = frozenset().union(*(flow.axes for flow in flows))
    if mixing >= Mixing.UNKNOWN:
        return Flow(mixing)
    if len({axis for axis, _ in axes}) < len(axes):
        return _UNKNOWN
    if axes and mixing > Mixing.MEAN:
        return _MIXED
    return Flow(Mixing.POOLED) if mixing is Mixing.RATIO and len(flows) > 1 else Flow(mixing, axes)


def _nonlinear(flow: Flow) -> Flow:
    """Return the flow after a function that does not commute with a mean."""
    if flow.mixing is Mixing.NONE or flow.mixing >= Mixing.UNKNOWN:
        return flow
    return _MIXED if flow.axes else Flow(Mixing.POOLED)


def _runs_along(flow: Flow, axes: Collection[int]) -> bool:
    return any(axis in axes for axis, _ in flow.axes)


def _moved(flow: Flow, new_axis: Callable[[int], int]) -> Flow:
    return Flow(flow.mixing, frozenset(RowAxis(new_axis(axis), stride) for axis, stride in flow.axes))


def _without_axes(flow: Flow, removed: Collection[int]) -> Flow:
    return _moved(flow, lambda axis: axis - sum(other < axis for other in removed))
