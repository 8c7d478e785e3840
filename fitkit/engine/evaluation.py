"""A pass over a split in evaluation mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fitkit.engine.adapter import Weights, take_apart
from fitkit.engine.forward import Rows
from fitkit.engine.fusing import Call, FusedStep, Pipeline
from fitkit.engine.split import COUNTER, Split
from fitkit.engine.tally import Tally, pack, step_losses, unpack
from fitkit.events import Steps
from fitkit.results import Scores

_NO_SETTINGS = jax.ShapeDtypeStruct((1,), np.float32)


@dataclass(frozen=True, eq=False)
class Evaluated:
    scores: Scores
    outputs: np.ndarray | None
    losses: np.ndarray | None


class Evaluator:
    """Scores the module as it is at each `run`. With `keep_rows` it also keeps each row's output and loss."""

    def __init__(self, split: Split, steps_per_call: int | None = None, *, keep_rows: bool = False) -> None:
        self.split, self._steps_per_call, self._keep_rows = split, steps_per_call, keep_rows
        self.probe = split.probe(take_apart(split.recipe.module)[0], train=False)
        self._step: FusedStep | None = None

    def compile(self) -> FusedStep:
        """Start compiling, or find the programs that were compiled before."""
        if self._step is not None:
            return self._step
        probe, keep_rows = self.probe, self._keep_rows

        def scored_rows(weights: Weights, batch: Rows, number: Any) -> Any:
            outputs, _ = probe.forward.outputs(weights, batch.x, np.uint32(0), number)
            return outputs, probe.forward.score(outputs, batch)

        def step(number: Any, weights: Weights, batch: Rows, _: Any) -> Any:
            outputs, scored = scored_rows(weights, batch, number)
            losses = scored.row_losses
            if keep_rows and losses.ndim == 0:  # A loss that gives only the mean is asked row by row.
                one_row = lambda output, y: probe.forward.recipe.loss.rows(output[None], y[None])[0]  # noqa: E731
                losses = jax.vmap(one_row)(outputs, batch.y)
            return number + 1, (pack(scored.sums), *((outputs, losses) if keep_rows else ()))

        recorded = (probe.sums, (probe.outputs, probe.row_losses) if keep_rows else ())
        record_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(recorded))
        specs = (COUNTER, probe.forward.blueprint.weights, _NO_SETTINGS)
        self._step = FusedStep(step, ("evaluate", keep_rows), self.split, probe, specs, record_bytes)
        return self._step

    def run(
        self, on_steps: Callable[[Steps], None] = lambda _: None, should_stop: Callable[[], bool] = bool
    ) -> Evaluated | None:
        """Return None if asked to stop before the end: part of a set has no score."""
        split = self.split
        blueprint, weights = take_apart(split.recipe.module)
        if blueprint != self.probe.forward.blueprint:
            self.probe, self._step = split.probe(blueprint, train=False), None
        step = self.compile()
        tally, done, kept = Tally(split.recipe.metrics), 0, []

        def deliver(call: Call, records: Any) -> None:
            nonlocal tally, done
            sums = unpack(self.probe.sums, records[0])
            tally, done = tally.plus(sums), done + len(call)
            kept.append([part.reshape(-1, *part.shape[2:]) for part in records[1:]])
            no_rates, rows = np.full(len(call), np.nan, np.float32), len(call) * call.batch_size
            on_steps(Steps(split.name, done - len(call) + 1, step_losses(sums), no_rates, rows, done, tally.scores))

        pipeline = Pipeline(deliver, self._steps_per_call)
        number, sent = np.uint32(0), 0
        while sent < split.batching.steps:
            if should_stop():
                return None
            indices = split.batching.indices(None, sent, min(pipeline.steps_per_call, step.capacity))
            if not step.is_ready(indices.shape[1]):
                continue
            pipeline.start_clock()
            number, call = step.dispatch(number, weights, indices, np.zeros((len(indices), 1), np.float32))
            pipeline.add(call)
            sent += len(call)
            pipeline.drain(leave=1)
        pipeline.drain()
        outputs, losses = map(np.concatenate, zip(*kept, strict=True)) if self._keep_rows else (None, None)
        return Evaluated(tally.scores(), outputs, losses)
