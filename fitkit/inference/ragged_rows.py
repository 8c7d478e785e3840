"""Rows of different lengths outside training: batching inputs to predict, and putting results back in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np

from fitkit.base.trees import PyTree
from fitkit.data.batch import Rows
from fitkit.data.ragged.array import Ragged
from fitkit.data.ragged.outputs import OUTPUTS
from fitkit.data.ragged.padding import PaddedInputs, RowLengths, Widths
from fitkit.errors import ShapeError
from fitkit.feeds.bucketed import padded, padded_specs
from fitkit.feeds.resident import gather
from fitkit.losses.sums import count_of
from fitkit.runtime.padding_inspection import inspect_padding, trace_at_another_length
from fitkit.runtime.parts import ModelParts
from fitkit.step.pure_model import StepKeys

_LEAST_WIDTH = 16


class RaggedInputs:
    """Inputs to predict from whose rows differ in length. Making it checks that the model can take them.

    Attributes:
        extents: The `Extent` of each of the model's outputs.
    """

    def __init__(self, parts: ModelParts, x: PyTree, method: str | None) -> None:
        self._rows = Rows(x)
        self._lengths = RowLengths.of(x)
        blueprint, weights = parts.adapter.split()
        model = replace(parts.pure_model(blueprint, row_count=count_of(x)), method=method)

        def run(batch: Rows) -> PyTree:
            outputs, _ = parts.objective.outputs(model, weights, batch.inputs, StepKeys())
            return outputs

        with parts.devices.tracing():
            trace_at_another_length(run, self._rows, self._lengths, 2)
            outputs = jax.eval_shape(run, padded_specs(self._rows, self._lengths.axes, 2, self._lengths.longest))
        self.extents = model.extents.known(OUTPUTS, outputs)
        inspect_padding(parts, model, weights, self._rows, self._lengths, objective=None)

        # The model may have no position embeddings beyond the longest row that it has taken.
        self._limits = np.full(len(self._lengths.table), np.iinfo(np.int64).max)
        for name, axis in self._lengths.axes:
            self._limits[axis] = min(self._limits[axis], parts.longest_rows[name])

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, Widths]]:
        """Yield the row numbers of batches of like lengths, each with its widths: a power of two, or the longest."""
        sizes = self._lengths.table.max(0)
        order = np.argsort(-sizes, kind="stable")
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            width = max(_LEAST_WIDTH, 1 << int(sizes[indices[0]] - 1).bit_length())
            yield indices, tuple(np.minimum(width, self._limits).tolist())

    def padded(self, indices: np.ndarray, widths: Widths) -> PaddedInputs:
        """Return these rows as the model takes them."""
        return padded(gather(self._rows, indices), self._lengths.axes, widths).inputs


def joined(batches: Sequence[PyTree]) -> PyTree:
    """Concatenate the batches' arrays along their rows, on the host."""

    def join(*parts: np.ndarray | Ragged) -> np.ndarray | Ragged:
        if any(isinstance(part, Ragged) for part in parts):
            return Ragged.joined(parts)
        return np.concatenate([np.asarray(part) for part in parts])

    try:
        return jax.tree.map(join, *batches)
    except ValueError as error:
        raise ShapeError(
            "Predictions, and metrics that need every row, must join the batches, but these differ in more than "
            f"their number of rows ({error}). Pad them to one shape."
        ) from error


def in_the_datas_order(results: PyTree, row_numbers: Sequence[np.ndarray]) -> PyTree:
    """Return joined results in the order of the data, given the row numbers of each batch as it came."""
    order = np.argsort(np.concatenate(row_numbers))
    return jax.tree.map(lambda array: array[order], results)
