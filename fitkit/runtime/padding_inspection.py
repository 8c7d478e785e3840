"""The checks of a model that is to take rows of different lengths: that it can, and that it ignores their padding."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fitkit.adapters.base import Weights, dotted
from fitkit.base.trees import PyTree, named_arrays
from fitkit.checks.batch_graph import BatchGraph
from fitkit.data.batch import Rows
from fitkit.data.ragged.array import Ragged
from fitkit.data.ragged.padding import RowLengths
from fitkit.feeds.bucketed import cropped, padded, padded_specs
from fitkit.parallel.arrays import put
from fitkit.parallel.devices import Devices
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.programs import compile_program, trace
from fitkit.step.objective import Objective
from fitkit.step.pure_model import PureModel, StepKeys
from fitkit.tracing.dataflow import Node, ancestors, graph_of
from fitkit.tracing.eager import is_eager

_NAME = "padding"
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 5e-2

_OUTPUTS_DEPEND = (
    "The rows differ in length, so each batch is padded with zeros, but the model's outputs change with the amount of "
    "padding. Its answer for a row then depends on the other rows of the batch. Give its __call__ (or forward=) an "
    "argument named mask, which is True at the real positions, and use that wherever positions meet: pool with "
    "h.mean(1, where=mask[..., None]), attend with mask=mask[:, None, None, :], give a recurrent layer "
    "seq_lengths=mask.sum(1), and multiply a convolution's inputs by mask[..., None]."
)
_LOSS_DEPENDS = (
    "The rows differ in length, so each batch is padded with zeros, but the loss changes with the amount of padding. "
    "Return a value for each position, of shape (rows, positions), and leave out the mean: fitkit then counts only "
    "the real ones. In an objective or a penalty, batch.mask is True at those, for any pooling or attention."
)


def trace_at_another_length(run: Callable[[Rows], PyTree], rows: Rows, lengths: RowLengths, count: int) -> None:
    """Trace `run` on a batch that is shorter than the widest. From the two, the model's `Extents` learn what varies."""
    try:
        jax.eval_shape(run, padded_specs(rows, lengths.axes, count, lengths.typical))
    except Exception as error:
        spans = {name: lengths.table[axis] for name, axis in lengths.axes}
        described = ", ".join(f"{name} has {own.min()} to {own.max()} positions" for name, own in spans.items())
        note = f"The rows differ in length ({described}), so the model and the loss must take batches of any length."
        (first, first_lengths), *others = spans.items()
        for name, own in others:
            if len(rows_apart := np.flatnonzero(own != first_lengths)):
                row = rows_apart[0]
                note += (
                    f" Row {row} has {first_lengths[row]} positions in {first} but {own[row]} in {name}, so these are "
                    "padded apart. If they belong together, give them the same length in every row."
                )
                break
        error.add_note(note)
        raise


def inspect_padding(
    parts: ModelParts, model: PureModel, weights: Weights, rows: Rows, lengths: RowLengths, objective: Objective | None
) -> None:
    """Warn if a row's outputs, or its loss under the `objective`, change when it is padded. Each model is asked once.

    It also notes the longest rows that the model has taken.
    """
    if parts.warner.is_due(_NAME) and not is_eager():
        subject = "outputs" if objective is None else "loss"
        if subject not in parts.padding_checks:
            _compare_with_and_without_padding(parts, model, weights, rows, lengths, objective)
            parts.padding_checks.update({subject, "outputs"})
    for name, axis in lengths.axes:
        parts.longest_rows[name] = max(parts.longest_rows.get(name, 0), lengths.longest[axis])


def warn_of_masked_outputs(parts: ModelParts, model: PureModel) -> None:
    """Warn if the model marks positions of its outputs as padding, but a built-in loss counts all positions."""
    counts_all = any(head.builtin_loss is not None and head.ignore_index is None for head in parts.objective.heads)
    if counts_all and any(model.masked_calls):
        parts.warner.warn(
            _NAME,
            "The model marks some positions of its outputs as padding, as an embedding with mask_zero does, but the "
            "loss and the metrics count every position. Pass the rows unpadded, as lists of arrays; or give the "
            "padding a label of its own, as in loss=fk.losses.CrossEntropy(ignore_index=-1).",
            subject="masked outputs",
        )


def warn_of_batch_norm(parts: ModelParts, model: PureModel, traced: BatchGraph) -> None:
    """Warn if a step updates a BatchNorm's statistics from the positions of a padded batch, and with no mask."""
    padding = traced.batch.padding
    assert padding is not None
    widths = [(width,) for width in padding.widths]
    padded_inputs = {node for node in jax.tree.leaves(traced.batch.x) if node.shape[1:2] in widths}
    changed = traced.changed_variables
    for path, node in zip(model.blueprint.variable_paths, traced.weights.variables, strict=True):
        if path[:-1] not in model.momenta or node not in changed:
            continue
        sources = ancestors([changed[node]])
        if not sources.isdisjoint(padding.lengths):
            continue
        # A second padded input, or a comparison with 0, may be a mask of the user's own.
        if len(sources & padded_inputs) != 1 or any(_compares(source, padded_inputs) for source in sources):
            continue
        parts.warner.warn(
            _NAME,
            f"The rows differ in length, so each batch is padded with zeros, and the BatchNorm "
            f"{dotted(path[:-1])} counts the padding in its statistics. Give the model's __call__ an "
            "argument named mask, and call the layer with mask=mask[..., None]; or use a LayerNorm.",
            subject="BatchNorm",
        )


def _compares(node: Node, inputs: set[Node]) -> bool:
    return node.op in ("eq", "ne", "gt") and node.inputs[0].source() in inputs


def _compare_with_and_without_padding(
    parts: ModelParts, model: PureModel, weights: Weights, rows: Rows, lengths: RowLengths, objective: Objective | None
) -> None:
    if not all(getattr(array, "is_fully_addressable", True) for array in jax.tree.leaves(weights)):
        return
    plain = replace(
        model, devices=Devices(), precision="float32", train=False, weight_specs=None, lost=None, last_row=None
    )

    def results(weights: Weights, batch: Rows, step: jax.Array) -> tuple[PyTree, list[jax.Array]]:
        keys = StepKeys(step=step)
        with jax.default_matmul_precision("highest"):
            if objective is None:
                return plain(weights, batch.inputs, keys)[0], []
            scored = objective(plain, weights, batch, keys)
        return scored.outputs, [scored.loss()]

    def both(weights: Weights, bare: Rows, filled: Rows, step: jax.Array) -> PyTree:
        weights = weights._replace(params=list(map(_as_if_trained, weights.params)))
        return results(weights, bare, step), results(weights, filled, step)

    arguments = (jax.tree.map(lambda array: put(array, None), weights), *_one_row_twice(rows, lengths), np.uint32(0))
    try:
        traced = trace(both, jax.eval_shape(lambda *arrays: arrays, *arguments), Devices())
    except Exception:  # The model needs longer rows, or the user's mesh. It is then taken on trust.
        return
    graph = graph_of(traced.traced.jaxpr)
    _, bare_nodes, _, step = jax.tree.unflatten(jax.tree.structure(arguments), graph.inputs)
    (output_nodes, loss_nodes), _ = jax.tree.unflatten(jax.tree.structure(traced.traced.out_info), graph.outputs)
    behind_outputs = ancestors(jax.tree.leaves(output_nodes))
    uses_mask = not behind_outputs.isdisjoint(bare_nodes.padding.lengths)
    # Noise is drawn anew for each shape, so it would differ too.
    checks_outputs = bool(behind_outputs) and not uses_mask and step not in behind_outputs
    has_own_loss = objective is not None and objective.has_users_loss
    checks_loss = has_own_loss and step not in ancestors(loss_nodes)
    if not checks_outputs and not checks_loss:
        return

    (bare_outputs, bare_loss), (outputs, loss) = compile_program(traced, runs_rarely=True)(*arguments)
    has_16_bits = any(node.is_inexact and node.type.dtype.itemsize <= 2 for node in graph.nodes)
    tolerance = _TOLERANCE_OF_16_BITS if has_16_bits else _TOLERANCE
    if _differ(bare_outputs, outputs, tolerance):
        if checks_outputs:
            parts.warner.warn(_NAME, _OUTPUTS_DEPEND)
    elif checks_loss and _differ(bare_loss, loss, tolerance):
        parts.warner.warn(_NAME, _LOSS_DEPENDS)


def _one_row_twice(rows: Rows, lengths: RowLengths) -> tuple[Rows, Rows]:
    """Return two batches of the start of one long row: with no padding, and with that of the widest bucket."""
    arrays = named_arrays(rows.x, rows.y)
    own = {axis: Ragged.of(arrays[name]).lengths for name, axis in lengths.axes}
    row = int(np.min(list(own.values()), axis=0).argmax())
    widths = tuple(max(1, min(width, int(own[axis][row]))) for axis, width in enumerate(lengths.typical))
    start = cropped(rows, lengths.axes, widths, np.array([row, row]))
    if start.weights is not None:
        start = start._replace(weights=np.ones_like(start.weights))
    return padded(start, lengths.axes, widths), padded(start, lengths.axes, lengths.longest)


def _as_if_trained(param: jax.Array) -> jax.Array:
    """Fill a parameter that is still all zeros, such as a bias, since it would hide what the padding will do."""
    if not jnp.issubdtype(param.dtype, jnp.floating):
        return param
    filler = 0.1 * jnp.sin(1.0 + jnp.arange(param.size)).reshape(param.shape)
    return jnp.where(param.any(), param, filler.astype(param.dtype))


def _differ(bare: PyTree, filled: PyTree, tolerance: float) -> bool:
    """Return whether two results differ where both have entries, which leaves out the padded positions."""
    for first, second in zip(jax.tree.leaves(bare), jax.tree.leaves(filled), strict=True):
        if not jnp.issubdtype(first.dtype, jnp.floating) or not first.size:
            continue
        shared = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
        expected, found = (np.asarray(array, float)[shared] for array in (first, second))
        if np.isfinite(expected).all() and not (abs(found - expected) <= tolerance * abs(expected).max()).all():
            return True
    return False
