"""A pass over a split that leaves the weights as they are, as evaluation and recalibration need."""

import math
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.data.batch import Rows
from fitkit.feeds.base import Block
from fitkit.parallel.sharding import placed
from fitkit.runtime.executor import Ending, Executor
from fitkit.runtime.fused_step import Call, FusedStep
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
        """Run the pass, and return False if it was stopped before its end.

        Args:
            weights: The model's arrays.
            deliver: Gets each call and its records, in order.
            should_stop: Asked before each block. All processes must get the same answer.
            steps_per_call: The batches in a block. None chooses by the clock.
            most: The number of batches after which the pass ends early.
            cut_at: A number of batches after which one call must end, and the next begin.
            on_call: Called just before each call is started.
        """
        weights = placed(weights, self._preflight.weights)
        batch_number = np.uint32(0)

        def dispatch(block: Block) -> Call:
            nonlocal batch_number
            on_call()
            no_settings = np.zeros((len(block), 1), np.float32)
            batch_number, call = self._step.dispatch(batch_number, weights, block, no_settings)
            return call

        executor = Executor(deliver, steps_per_call)
        with closing(self._split.source), closing(self._split.open(self._preflight)) as feed:
            for length in [cut_at, most - cut_at] if cut_at else [most]:
                if executor.run(feed, self._step, dispatch, most=length, agree_to_stop=should_stop) is Ending.STOPPED:
                    return False
        return True
