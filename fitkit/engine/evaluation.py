"""A pass over a split in evaluation mode."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fitkit.data.stream import Data
from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.fusing import Call, FusedStep, Pipeline
from fitkit.engine.heads import Head
from fitkit.engine.placement import device_memory_in_use
from fitkit.engine.recipe import Recipe, Rows
from fitkit.engine.sources import Cutting, source_of
from fitkit.engine.split import COUNTER, Split
from fitkit.engine.tally import Tally, pack, step_losses, unpack
from fitkit.errors import ShapeError
from fitkit.events import Steps
from fitkit.metrics.whole_set import WholeSet, WholeSetMetric
from fitkit.results import Scores
from fitkit.usage import Meter

_NO_SETTINGS = jax.ShapeDtypeStruct((1,), np.float32)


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
    classes = recipe.classes.get(name)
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
        self.split = Split(source_of(recipe, name, data, Cutting(batch_size)))
        self.probe = self.split.probe(take_apart(recipe.module)[0], train=False)
        needs_rows = any(isinstance(metric, WholeSetMetric) for metric in recipe.metrics)
        self._steps_per_call, self._keep = steps_per_call, (*keep, *["outputs"] * needs_rows)
        self._step: FusedStep | None = None

    def compile(self) -> FusedStep:
        """Start compiling, or find the programs that were compiled before."""
        if self._step is not None:
            return self._step
        forward, keep = self.probe.forward, self._keep

        def row_losses(head: Head, outputs: Any, y: Any) -> Any:
            losses, masses, _ = forward.losses(head, outputs, y)
            if losses.ndim == 0:  # A loss that gives only the mean is asked row by row.
                alone = jax.tree.map(lambda array: array[:, None], (outputs, y))
                losses = jax.vmap(lambda *row: forward.losses(head, *row).losses)(*alone)
            return losses, masses

        def step(number: Any, weights: Weights, batch: Rows, _: Any) -> Any:
            outputs, _ = forward.outputs(weights, batch.x, np.uint32(0), number)
            heads = [head for head in forward.recipe.heads if head.loss and "losses" in keep]
            kept = outputs if "outputs" in keep else None, [row_losses(head, outputs, batch.y) for head in heads]
            return number + 1, (pack(forward.score(outputs, batch).sums), kept)

        recorded = (self.probe.sums, self.probe.outputs if "outputs" in keep else None)
        record_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(recorded))
        specs = (COUNTER, forward.blueprint.weights, _NO_SETTINGS)
        key = ("evaluate", "outputs" in keep, "losses" in keep)
        self._step = FusedStep(step, key, self.split, self.probe, specs, record_bytes)
        return self._step

    def run(
        self,
        on_steps: Callable[[Steps], None] = lambda _: None,
        should_stop: Callable[[], bool] = bool,
        reported: int = 0,
    ) -> Evaluated | None:
        """Return None if asked to stop before the end: part of a set has no score.

        The first `reported` steps are not passed to `on_steps`, because an interrupted run did that.
        """
        split, source = self.split, self.split.source
        blueprint, weights = take_apart(split.recipe.module)
        if blueprint != self.probe.forward.blueprint:
            self.probe, self._step = split.probe(blueprint, train=False), None
        step, meter = self.compile(), Meter(device_memory_in_use)
        tally, done, kept, batches = Tally(split.recipe.metrics, split.name), 0, [], []

        def deliver(call: Call, records: Any) -> None:
            nonlocal tally, done
            sums = unpack(self.probe.sums, records[0])
            tally, first, done = tally.plus(sums), done + 1, done + len(call)
            kept.append(jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), records[1]))
            no_rates, rows = np.full(len(call), np.nan, np.float32), len(call) * call.batch_size
            steps = Steps(split.name, first, step_losses(sums), no_rates, rows, done, tally.scores, meter.add(rows))
            if done > reported:
                on_steps(steps)

        pipeline = Pipeline(split.name, deliver, self._steps_per_call)
        number, sent = np.uint32(0), 0
        with closing(source), closing(split.open(self.probe)) as feed:
            while (layout := feed.upcoming()) or not feed.is_over:
                if should_stop():
                    return None
                if layout is None or not step.is_ready(layout):
                    continue
                most = min(pipeline.steps_per_call, reported - sent) if sent < reported else pipeline.steps_per_call
                block = feed.take(most, step.capacity(layout))
                if self._keep and not source.is_whole:
                    read = map(block.batch, range(len(block)))
                    batches += [rows if "x" in self._keep else rows._replace(x=None) for rows in read]
                meter.start()
                pipeline.start_clock()
                number, call = step.dispatch(number, weights, block, np.zeros((len(block), 1), np.float32))
                pipeline.add(call)
                sent += len(call)
                pipeline.drain(leave=1)
        pipeline.drain()
        if not self._keep:
            return Evaluated(tally.scores({}))
        (outputs, losses), rows = joined(kept), source.rows if source.is_whole else joined(batches)
        return Evaluated(tally.scores(self._whole_sets(outputs, rows)), outputs, losses, rows)

    def _whole_sets(self, outputs: Any, rows: Rows) -> dict[str, WholeSet]:
        recipe, source = self.split.recipe, self.split.source
        found: dict[str, WholeSet] = {}
        for head in recipe.heads:
            if names := [metric.name for metric in head.metrics if isinstance(metric, WholeSetMetric)]:
                output, y, name = head.output(outputs), np.asarray(head.target(rows.y)), head.target_name(rows.y)
                weights = source.example.weights if source.is_whole else rows.weights
                about = (head.task(output, y), recipe.classes.get(name), None, head.ignore_index)
                is_named = y is not head.target(source.example.y) and y.dtype == np.int32
                found |= dict.fromkeys(
                    names, WholeSet(output, labels_of(recipe, name, y) if is_named else y, y, weights, *about)
                )
        return found
