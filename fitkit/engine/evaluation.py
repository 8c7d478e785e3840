"""A pass over a split in evaluation mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fitkit.data.batching import Batching
from fitkit.data.dataset import Dataset
from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.forward import Rows
from fitkit.engine.fusing import Call, FusedStep, Pipeline
from fitkit.engine.placement import device_memory_in_use
from fitkit.engine.recipe import Recipe
from fitkit.engine.split import COUNTER, Split
from fitkit.engine.tally import Tally, pack, step_losses, unpack
from fitkit.events import Steps
from fitkit.metrics.whole_set import WholeSetMetric
from fitkit.results import Scores
from fitkit.usage import Meter

_NO_SETTINGS = jax.ShapeDtypeStruct((1,), np.float32)


@dataclass(frozen=True, eq=False)
class Evaluated:
    scores: Scores
    outputs: np.ndarray | None = None
    losses: np.ndarray | None = None


class Evaluator:
    """Scores the module as it is at each `run`. With `keep_rows` it also keeps each row's output and loss."""

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        data: Dataset,
        batch_size: int,
        steps_per_call: int | None = None,
        *,
        keep_rows: bool = False,
    ) -> None:
        self.split = Split(recipe, name, data, Batching.of(len(data), batch_size))
        self.probe = self.split.probe(take_apart(recipe.module)[0], train=False)
        self._steps_per_call, self._keep_losses = steps_per_call, keep_rows
        self._keep_outputs = keep_rows or any(isinstance(metric, WholeSetMetric) for metric in recipe.metrics)
        self._step: FusedStep | None = None

    def compile(self) -> FusedStep:
        """Start compiling, or find the programs that were compiled before."""
        if self._step is not None:
            return self._step
        forward, kept = self.probe.forward, self._keep_outputs + self._keep_losses

        def loss_of_one(output: Any, target: Any) -> Any:
            return forward.recipe.loss.rows(output[None], target[None])[0]

        def step(number: Any, weights: Weights, batch: Rows, _: Any) -> Any:
            outputs, _ = forward.outputs(weights, batch.x, np.uint32(0), number)
            scored = forward.score(outputs, batch)
            losses = scored.row_losses
            if self._keep_losses and losses.ndim == 0:  # A loss that gives only the mean is asked row by row.
                losses = jax.vmap(loss_of_one)(outputs, batch.y)
            return number + 1, (pack(scored.sums), *(outputs, losses)[:kept])

        recorded = (self.probe.sums, (self.probe.outputs, self.probe.row_losses)[:kept])
        record_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(recorded))
        specs = (COUNTER, forward.blueprint.weights, _NO_SETTINGS)
        self._step = FusedStep(step, ("evaluate", kept), self.split, self.probe, specs, record_bytes)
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
        split = self.split
        blueprint, weights = take_apart(split.recipe.module)
        if blueprint != self.probe.forward.blueprint:
            self.probe, self._step = split.probe(blueprint, train=False), None
        step, meter = self.compile(), Meter(device_memory_in_use)
        tally, done, kept = Tally(split.recipe.metrics, split.name), 0, []

        def deliver(call: Call, records: Any) -> None:
            nonlocal tally, done
            sums = unpack(self.probe.sums, records[0])
            tally, first, done = tally.plus(sums), done + 1, done + len(call)
            kept.append([part.reshape(-1, *part.shape[2:]) for part in records[1:]])
            no_rates, rows = np.full(len(call), np.nan, np.float32), len(call) * call.batch_size
            steps = Steps(split.name, first, step_losses(sums), no_rates, rows, done, tally.scores, meter.add(rows))
            if done > reported:
                on_steps(steps)

        pipeline = Pipeline(split.name, deliver, self._steps_per_call)
        number, sent = np.uint32(0), 0
        while sent < split.batching.steps:
            if should_stop():
                return None
            most = min(pipeline.steps_per_call, step.capacity, reported - sent if sent < reported else step.capacity)
            indices = split.batching.indices(None, sent, most)
            if not step.is_ready(indices.shape[1]):
                continue
            meter.start()
            pipeline.start_clock()
            number, call = step.dispatch(number, weights, indices, np.zeros((len(indices), 1), np.float32))
            pipeline.add(call)
            sent += len(call)
            pipeline.drain(leave=1)
        pipeline.drain()
        arrays = [np.concatenate(parts) for parts in zip(*kept, strict=True)]
        return Evaluated(tally.scores(split.whole_set(arrays[0]) if arrays else None), *arrays)
