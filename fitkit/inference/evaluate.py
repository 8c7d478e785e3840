"""A pass over a split in evaluation mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.data.batch import Rows
from fitkit.data.stream import Data
from fitkit.errors import ShapeError
from fitkit.feeds.choose import BatchSpec, source_of
from fitkit.metrics.totals import Tally, pack, step_losses, unpack
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric
from fitkit.parallel.consistency import require_same_weights
from fitkit.records.events import Steps
from fitkit.records.results import Scores
from fitkit.records.usage import Meter
from fitkit.runtime.executor import Call
from fitkit.runtime.preflight import Split
from fitkit.runtime.reading_pass import ReadingPass
from fitkit.step.recipe import Recipe
from fitkit.step.supervised import Head


@dataclass(frozen=True, eq=False)
class Evaluated:
    """`losses` has each row's loss and mass, for each head with a loss. `rows` are those that were scored."""

    scores: Scores
    outputs: Any = None
    losses: Any = None
    rows: Any = None


def joined(batches: Sequence[Any]) -> Any:
    try:
        return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts]), *batches)
    except ValueError as error:
        raise ShapeError(
            "Predictions, and metrics that need every row, must join the batches, but these differ in more than "
            f"their number of rows ({error}). Pad them to one shape."
        ) from error


def labels_of(recipe: Recipe, name: str, encoded: Any) -> Any:
    classes = recipe.vocabulary.classes.get(name)
    are_classes = classes and encoded.dtype.kind in "iu" and encoded.min() >= 0 and encoded.max() < len(classes)
    ignores = any(head.ignore_index is not None for head in recipe.heads)
    return np.array(classes)[encoded] if are_classes and not ignores else encoded


class Evaluator:
    """Scores the module as it is at each `run`. `keep` may have "outputs", "losses" and "x", for each row."""

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        data: Data,
        batch_size: int,
        steps_per_call: int | None = None,
        *,
        keep: Sequence[str] = (),
    ) -> None:
        self.split = Split(recipe, source_of(recipe.encoder, recipe.devices, name, data, BatchSpec(batch_size)))
        self.probe = self.split.probe(train=False)
        needs_rows = any(isinstance(metric, WholeSetMetric) for metric in recipe.metrics)
        self._steps_per_call, self._keep = steps_per_call, (*keep, "outputs") if needs_rows else tuple(keep)
        self._pass: ReadingPass | None = None

    def compile(self) -> ReadingPass:
        """Start compiling, or find the programs that were compiled before."""
        if self._pass is not None:
            return self._pass
        forward, keep, source = self.probe.forward, self._keep, self.split.source

        def rows_to_keep(batch: Rows) -> Rows | None:
            """They come back from the devices, since no one process may have read them all."""
            return (
                Rows(batch.x if "x" in keep else None, batch.y, batch.weights) if keep and not source.is_whole else None
            )

        def row_losses(head: Head, outputs: Any, y: Any) -> Any:
            losses, masses, _ = forward.losses(head, outputs, y)
            if losses.ndim == 0:  # A loss that gives only the mean is asked row by row.
                alone = jax.tree.map(lambda array: array[:, None], (outputs, y))
                losses = jax.vmap(lambda *row: forward.losses(head, *row).losses)(*alone)
            return losses, masses

        def compute(weights: Weights, batch: Rows, number: Any) -> Any:
            outputs, _ = forward.outputs(weights, batch.x, np.uint32(0), number)
            losses = [
                row_losses(head, outputs, batch.y) for head in forward.recipe.heads if head.loss and "losses" in keep
            ]
            kept = outputs if "outputs" in keep else None, losses, rows_to_keep(batch)
            return pack(forward.score(outputs, batch).sums), kept

        recorded = (self.probe.sums, self.probe.outputs if "outputs" in keep else None, rows_to_keep(source.one_batch))
        self._pass = ReadingPass(self.split, self.probe, compute, ("evaluate", keep, source.is_whole), recorded)
        return self._pass

    def run(
        self,
        on_steps: Callable[[Steps], None] = lambda _: None,
        should_stop: Callable[[], bool] = lambda: False,
        reported: int = 0,
    ) -> Evaluated | None:
        """Return None if asked to stop before the end: part of a set has no score.

        The first `reported` steps are not passed to `on_steps`, because an interrupted run did that.
        """
        split, source = self.split, self.split.source
        blueprint, weights = split.recipe.adapter.split()
        if blueprint != self.probe.forward.blueprint:
            self.probe, self._pass = split.probe(train=False), None
        require_same_weights(split.recipe.devices.team, split.recipe.adapter.named_weights)
        meter = Meter(split.recipe.devices.memory_in_use)
        tally, done, kept = Tally(split.recipe.metrics, split.name), 0, []

        def deliver(call: Call, records: Any) -> None:
            nonlocal tally, done
            sums = unpack(self.probe.sums, records[0])
            tally, first, done = tally.plus(sums), done + 1, done + len(call)
            kept.append(jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), records[1]))
            no_rates, rows = np.full(len(call), np.nan, np.float32), len(call) * call.batch_size
            steps = Steps(split.name, first, step_losses(sums), no_rates, rows, done, tally.scores, meter.add(rows))
            if done > reported:
                on_steps(steps)

        if not self.compile().run(
            weights, deliver, should_stop, self._steps_per_call, cut_at=reported, on_call=meter.start
        ):
            return None
        if not self._keep:
            return Evaluated(tally.scores({}))
        outputs, losses, read = joined(kept)
        rows = source.rows if source.is_whole else read
        return Evaluated(tally.scores(self._whole_sets(outputs, rows)), outputs, losses, rows)

    def _whole_sets(self, outputs: Any, rows: Rows) -> dict[str, WholeSet]:
        recipe, source = self.split.recipe, self.split.source
        found: dict[str, WholeSet] = {}
        for head in recipe.heads:
            if names := [metric.name for metric in head.metrics if isinstance(metric, WholeSetMetric)]:
                output, y, name = head.output(outputs), np.asarray(head.target(rows.y)), head.target_name(rows.y)
                weights = source.example.weights if source.is_whole else rows.weights
                about = (head.task(output, y), recipe.vocabulary.classes.get(name), None, head.ignore_index)
                is_named = y is not head.target(source.example.y) and y.dtype == np.int32
                found |= dict.fromkeys(
                    names, WholeSet(output, labels_of(recipe, name, y) if is_named else y, y, weights, *about)
                )
        return found
