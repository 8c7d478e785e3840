"""A pass over a split that leaves the weights as they are, as evaluation and recalibration need."""

import math
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.data.batch import Rows
from fitkit.parallel.sharding import placed
from fitkit.runtime.executor import Call, FusedStep, Pipeline
from fitkit.runtime.preflight import COUNTER, BoundSplit, Preflight

_NO_SETTINGS = jax.ShapeDtypeStruct((1,), np.float32)


class ReadingPass:
    """`compute(weights, batch, number)` gives a batch's record, which has about the size of `recorded`."""

    def __init__(
        self,
        split: BoundSplit,
        preflight: Preflight,
        compute: Callable[[Weights, Rows, Any], Any],
        key: Hashable,
        recorded: Any,
    ) -> None:
        def step(number: Any, weights: Weights, batch: Rows, _: Any) -> Any:
            return number + 1, compute(weights, split.parts.devices.split_rows(batch), number)

        record_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(recorded))
        self._split, self._preflight = split, preflight
        self._step = FusedStep(step, key, split, preflight, (COUNTER, preflight.weights, _NO_SETTINGS), record_bytes)

    def run(
        self,
        weights: Weights,
        deliver: Callable[[Call, Any], None],
        should_stop: Callable[[], bool] = lambda: False,
        steps_per_call: int | None = None,
        *,
        most: float = math.inf,
        cut_at: int = 0,
        on_call: Callable[[], None] = lambda: None,
    ) -> bool:
        """Return whether it reached the end, or `most` batches. A call ends at batch `cut_at`."""
        weights, pipeline = placed(weights, self._preflight.weights), Pipeline(self._split, deliver, steps_per_call)
        number, sent = np.uint32(0), 0
        with closing(self._split.source), closing(self._split.open(self._preflight)) as feed:
            while sent < most and ((layout := feed.upcoming()) or not feed.is_over):
                if should_stop():
                    return False
                if layout is None or not self._step.is_ready(layout):
                    continue
                left = (cut_at if sent < cut_at else most) - sent
                block = feed.take(int(min(pipeline.steps_per_call, left)), self._step.capacity(layout))
                on_call()
                pipeline.start_clock()
                number, call = self._step.dispatch(number, weights, block, np.zeros((len(block), 1), np.float32))
                pipeline.add(call)
                sent += len(call)
                pipeline.drain(leave=1)
        pipeline.drain()
        return True
