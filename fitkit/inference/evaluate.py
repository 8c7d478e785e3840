"""Scoring a model on one split of the data, in evaluation mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.base.trees import PyTree, map_named
from fitkit.checks.batch_dependence import FunctionChecks
from fitkit.checks.image_shapes import warn_of_another_image_shape
from fitkit.data.batch import Rows
from fitkit.data.ragged.array import Ragged, map_values, values_of
from fitkit.data.ragged.outputs import OUTPUTS, cut_back
from fitkit.data.ragged.padding import Padding
from fitkit.data.stream import Data, Stream
from fitkit.errors import ShapeError
from fitkit.feeds.choose import BatchSpec, source_of
from fitkit.inference.ragged_rows import in_the_datas_order, joined
from fitkit.losses.base import FromFunction
from fitkit.losses.quantile import median_of, several_quantiles
from fitkit.losses.row_by_row import losses_alone
from fitkit.losses.sums import count_of, for_every_row
from fitkit.metrics.totals import Tally, pack, step_losses, unpack
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric
from fitkit.parallel.consistency import require_same_weights
from fitkit.records.events import Steps
from fitkit.records.results import Scores
from fitkit.records.usage import Meter
from fitkit.runtime.fused_step import Call
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.preflight import BoundSplit
from fitkit.runtime.reading_pass import ReadingPass
from fitkit.step.heads import Head
from fitkit.step.pure_model import StepKeys
from fitkit.step.supervised import Supervised, output_of

# What an evaluation can keep for each row, besides computing the scores.
PerRow: TypeAlias = Literal["outputs", "losses", "x"]


class HeadLosses(NamedTuple):
    """One head's loss for each row, and how much each row counts in it, or None if all count alike.

    A loss that needs the whole batch has none for a row. Inside a pass, `is_valid` is False for such rows.
    """

    losses: PyTree = None
    row_weights: PyTree = None
    is_valid: PyTree = None


@dataclass(frozen=True, eq=False)
class Evaluated:
    """The result of a pass over a split. All but the scores are there only if they were to be kept.

    Attributes:
        scores: The loss and the metrics of the whole split.
        outputs: The model's outputs for each row.
        losses: The losses of each head that has a loss.
        rows: The rows that were scored.
    """

    scores: Scores
    outputs: PyTree = None
    losses: Sequence[HeadLosses] = ()
    rows: Rows = Rows(None)  # noqa: RUF009


class _Kept(NamedTuple):
    outputs: PyTree
    losses: list[HeadLosses]
    rows: Rows | None
    padding: Padding | None = None


class Evaluator:
    """Scores a model on one split. Making it checks the data; each `run` scores the model as it is then.

    Attributes:
        split: The data, bound to the model.
        preflight: What the checks have shown.
    """

    def __init__(
        self,
        parts: ModelParts,
        name: str,
        data: Data,
        batch_size: int,
        steps_per_call: int | None = None,
        *,
        keep: Sequence[PerRow] = (),
        is_default_size: bool = False,
    ) -> None:
        warn_of_another_image_shape(data, parts.vocabulary, parts.warner)
        spec = BatchSpec(batch_size, is_evaluation=True)
        self.split = BoundSplit(parts, source_of(parts.encoder, parts.devices, name, data, spec))
        self.preflight = self.split.preflight(train=False)
        self._steps_per_call = steps_per_call
        self._keep = frozenset(keep)
        if any(isinstance(metric, WholeSetMetric) for metric in parts.objective.metrics):
            self._keep |= {"outputs"}
        self._pass: ReadingPass | None = None
        if not keep and not isinstance(data, Stream):  # A stream's batches are as the user made them.
            self._check_batch_size(batch_size, len(data), is_default_size)

    def _check_batch_size(self, batch_size: int, rows: int, is_default: bool) -> None:
        """Warn of a score that depends on the batch size, if the model has had another one or the user chose none."""
        parts = self.split.parts
        other_sizes = [size for size in sorted(parts.batch_sizes) if min(size, rows) != min(batch_size, rows)]
        is_chosen = not is_default or batch_size in parts.batch_sizes or self.split.source.batches == 1
        if other_sizes or not is_chosen:
            y = self.split.source.one_batch.y
            preflight = self.preflight
            checks = FunctionChecks(parts.warner, preflight.objective.heads, preflight.outputs, y, preflight.pairs_rows)
            checks.check_batch_size(batch_size, other_sizes[0] if other_sizes else None)
        parts.batch_sizes.add(batch_size)

    def compile(self) -> ReadingPass:
        """Start compiling, or find the programs that were compiled before."""
        if self._pass is None:
            source = self.split.source
            key = ("evaluate", self._keep, source.is_whole)
            outputs = self.preflight.outputs if "outputs" in self._keep else None
            recorded = (self.preflight.sums, outputs, self._rows_to_keep(source.one_batch))
            fills = self.preflight.can_fill_short_batch
            self._pass = ReadingPass(
                self.split, self.preflight, self._score_batch, key, recorded, fills_short_batch=fills
            )
        return self._pass

    def run(
        self,
        on_steps: Callable[[Steps], None] = lambda _: None,
        should_stop: Callable[[], bool] = lambda: False,
        reported: int = 0,
        on_compiling: Callable[[], None] = lambda: None,
    ) -> Evaluated | None:
        """Score the whole split. Return None if asked to stop before the end, since part of a split has no score.

        Args:
            on_steps: Is told of each block of batches that has been scored.
            should_stop: Is asked between blocks.
            reported: The number of first batches that `on_steps` is not told of, because an interrupted run did that.
            on_compiling: Is called whenever the pass has to wait for the compiler.
        """
        parts = self.split.parts
        blueprint, weights = parts.adapter.split()
        if self.preflight.is_outdated(blueprint):
            self.preflight = self.split.preflight(train=False)
            self._pass = None
        require_same_weights(parts.devices.team, parts.adapter.named_weights)
        meter = Meter(parts.devices.memory_in_use)
        tally = Tally(parts.objective.metrics, self.split.name)
        done = 0
        kept: list[_Kept] = []
        row_numbers: list[np.ndarray] = []

        def deliver(call: Call, records: tuple[np.ndarray, _Kept]) -> None:
            nonlocal tally, done
            packed_sums, kept_by_step = records
            if self.preflight.can_fill_short_batch:
                kept_by_step = jax.tree.map(lambda array: array[:, : call.batch_size], kept_by_step)
            sums = unpack(self.preflight.sums, packed_sums)
            tally = tally.plus(sums)
            first = done + 1
            done += len(call)
            kept.append(self._without_padding(jax.tree.map(_with_steps_joined, kept_by_step)))
            if kept_by_step.padding is not None:
                row_numbers.extend(np.array(call.block.origin(step).rows) for step in range(len(call)))
            no_lr = np.full(len(call), np.nan, np.float32)
            rows = len(call) * call.batch_size
            steps = Steps(self.split.name, first, step_losses(sums), no_lr, rows, done, tally.scores, meter.add(rows))
            if done > reported:
                on_steps(steps)

        is_complete = self.compile().run(
            weights,
            deliver,
            should_stop,
            self._steps_per_call,
            cut_at=reported,
            on_call=meter.start,
            on_compiling=on_compiling,
        )
        return self._result(tally, kept, row_numbers) if is_complete else None

    def _score_batch(self, weights: Weights, batch: Rows, keys: StepKeys) -> tuple[jax.Array, _Kept]:
        """Inside a trace, return a batch's packed sums and what is kept of its rows."""
        objective = self.preflight.objective
        scored = objective(self.preflight.model, weights, batch, keys)
        losses = []
        if "losses" in self._keep:
            losses = [self._losses_of(head, scored.outputs, batch) for head in objective.heads if head.loss]
        outputs = for_every_row(scored.outputs, count_of(batch.x)) if "outputs" in self._keep else None
        return pack(scored.sums), _Kept(
            outputs, losses, self._rows_to_keep(batch), batch.padding if self._keep else None
        )

    def _without_padding(self, kept: _Kept) -> _Kept:
        """Cut what was kept of padded rows back to their lengths, so that the padding takes no memory."""
        padding = kept.padding
        if padding is None:
            return kept

        def cut(name: str, array: np.ndarray) -> np.ndarray | Ragged:
            axis = padding.axis_of(name)
            return array if axis is None else Ragged.from_padded(array, padding.lengths[axis])

        outputs = cut_back(kept.outputs, self.preflight.model.extents.known(OUTPUTS, kept.outputs), padding)
        rows = kept.rows and Rows(map_named(cut, "x", kept.rows.x), map_named(cut, "y", kept.rows.y), kept.rows.weights)
        return _Kept(outputs, kept.losses, rows)

    def _losses_of(self, head: Head, outputs: PyTree, batch: Rows) -> HeadLosses:
        y = batch.y
        objective = self.preflight.objective
        assert isinstance(objective, Supervised)
        losses, row_weights, _ = objective.row_losses(head, outputs, batch, self.preflight.model)
        if losses.ndim == 0 and self.preflight.pairs_rows:
            return HeadLosses()
        if losses.ndim == 0:
            assert isinstance(head.loss, FromFunction)
            return HeadLosses(*losses_alone(head.loss.values, output_of(head, outputs), head.target(y), losses))
        return HeadLosses(losses, row_weights)

    def _rows_to_keep(self, batch: Rows) -> Rows | None:
        """Rows that are not all in memory come back from the devices, since no one process may have read them all."""
        if not self._keep or self.split.source.is_whole:
            return None
        return Rows(batch.x if "x" in self._keep else None, batch.y, batch.weights)

    def _result(self, tally: Tally, kept: list[_Kept], row_numbers: list[np.ndarray]) -> Evaluated:
        if not self._keep:
            return Evaluated(tally.scores({}))
        outputs, losses, rows, _ = in_the_datas_order(joined(kept), row_numbers) if row_numbers else joined(kept)
        losses = [own if own.is_valid is None or own.is_valid.all() else HeadLosses() for own in losses]
        if self.split.source.is_whole:
            rows = self.split.source.rows
        return Evaluated(tally.scores(self._whole_sets(outputs, rows)), outputs, losses, rows)

    def _whole_sets(self, outputs: PyTree, rows: Rows) -> dict[str, WholeSet]:
        """Return, by the name of each metric that needs every row at once, the rows that it is to score."""
        whole_sets: dict[str, WholeSet] = {}
        for head in self.preflight.objective.heads:
            if names := [metric.name for metric in head.metrics if isinstance(metric, WholeSetMetric)]:
                whole_sets |= dict.fromkeys(names, self._whole_set(head, outputs, rows))
        return whole_sets

    def _whole_set(self, head: Head, outputs: PyTree, rows: Rows) -> WholeSet:
        parts = self.split.parts
        source = self.split.source
        output = head.output(outputs)
        target = head.target(rows.y)
        weights = source.example.weights if source.is_whole else rows.weights
        if isinstance(output, Ragged) or isinstance(target, Ragged):  # Each position is then a row.
            are_both_ragged = isinstance(output, Ragged) and isinstance(target, Ragged)
            if not are_both_ragged or not np.array_equal(output.lengths, target.lengths):
                raise ShapeError(
                    "A metric that needs every row at once compares the outputs with the targets position by position, "
                    "but their rows have other lengths. Drop it, and score what predict returns."
                )
            weights = None if weights is None else np.repeat(weights, target.lengths)
            output = output.values
        encoded = np.asarray(values_of(target))
        name = head.target_name(rows.y)
        was_encoded = encoded is not values_of(head.target(source.example.y)) and encoded.dtype == np.int32
        quantiles = several_quantiles(head.loss)
        return WholeSet(
            outputs=head.as_logits(output),
            raw_outputs=output if head.squashing else None,
            targets=labels_of(parts, name, encoded) if was_encoded else encoded,
            encoded=encoded,
            weights=weights,
            task=head.task(output, encoded),
            classes=parts.vocabulary.classes.get(name),
            given_decoded=median_of(output, quantiles).reshape(encoded.shape) if quantiles else None,
            ignore_index=head.ignore_index,
        )


def _with_steps_joined(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def labels_of(parts: ModelParts, target_name: str, encoded: np.ndarray) -> np.ndarray:
    """Turn class numbers back into the user's labels. Anything that may not be class numbers is returned as it is."""
    classes = parts.vocabulary.classes.get(target_name)
    if not classes:
        return encoded
    if isinstance(encoded, Ragged):
        return map_values(lambda values: labels_of(parts, target_name, values), encoded)
    if any(head.ignore_index is not None for head in parts.objective.heads):
        if isinstance(classes[0], str) or encoded.dtype.kind not in "iu":  # An ignored position has no name.
            return encoded
        is_class = (encoded >= 0) & (encoded < len(classes))
        return np.where(is_class, np.array(classes)[np.where(is_class, encoded, 0)], encoded)
    are_class_numbers = encoded.dtype.kind in "iu" and encoded.min() >= 0 and encoded.max() < len(classes)
    return np.array(classes)[encoded] if are_class_numbers else encoded
