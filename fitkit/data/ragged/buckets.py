"""The few lengths that batches are padded to, and which rows share a batch.

Each shape of batch must be compiled, so the rows are put into at most `MOST_BUCKETS` buckets by their length. An epoch
shuffles the rows within each bucket, lines the buckets up, and cuts that line into steps. So a step that straddles two
buckets is full too, and an epoch has exactly as many steps as it would with rows of one length.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fitkit.data.batching import Batching
from fitkit.data.ragged.padding import RowLengths, Widths

MOST_BUCKETS = 6
# Steps of one bucket come in runs, since one call of a program can only take steps of one shape.
MOST_STEPS_IN_A_RUN = 8
# A further bucket must spare this share of the padded positions to be worth compiling.
_LEAST_SAVING = 0.04
_LEAST_MULTIPLE = 4


class BucketedStep(NamedTuple):
    """The numbers of one step's rows, and the widths that they are padded to."""

    indices: np.ndarray
    widths: Widths


class Buckets:
    """The buckets of a data set, and the steps of each of its epochs.

    No bucket is wider than the longest row, since a model may have no position embeddings beyond that.

    Args:
        lengths: The lengths of the rows.
        steps: The sizes of an epoch's steps.
        groups_rows: Whether rows of like length share a step. Otherwise the rows keep their order.
    """

    def __init__(self, lengths: RowLengths, steps: Batching, *, groups_rows: bool) -> None:
        self._steps = steps
        self._groups_rows = groups_rows
        sizes = lengths.table.max(0)
        line = np.sort(sizes)[-steps.rows :] if groups_rows else sizes[: steps.rows]
        longest_of_steps = np.maximum.reduceat(line, self._starts())
        limits = _limits(longest_of_steps, int(sizes.max()))
        self._bucket_of_row = np.searchsorted(limits, sizes).astype(np.int8)
        self._widths: list[Widths] = []
        for limit in limits:
            needed = lengths.table[:, sizes <= limit].max(1, initial=1)
            self._widths.append(tuple(np.minimum(_rounded_up(needed), lengths.longest).tolist()))

    def shapes(self) -> list[tuple[int, Widths]]:
        """Return the numbers of rows and the widths that the steps of an epoch have. A short last step's come last."""
        return list(dict.fromkeys((len(step.indices), step.widths) for step in self.epoch(None, 1)))

    def epoch(self, seed: int | None, epoch: int, done: int = 0) -> Iterator[BucketedStep]:
        """Yield an epoch's steps after the first `done`. They depend on the arguments alone, as a resume needs."""
        steps = self._steps
        generator = None if seed is None else np.random.default_rng([seed, epoch])
        row_count = len(self._bucket_of_row)
        line = (np.arange(row_count) if generator is None else generator.permutation(row_count))[: steps.rows]
        if self._groups_rows:
            line = line[np.argsort(self._bucket_of_row[line], kind="stable")]
        starts = self._starts()
        stops = np.append(starts[1:], steps.rows)
        buckets = np.maximum.reduceat(self._bucket_of_row[line], starts)

        numbers = np.arange(steps.steps)
        if self._groups_rows:
            short, full = np.split(numbers, [steps.steps - steps.full])
            if generator is not None:
                full = _in_shuffled_runs(full, buckets[full], generator)
            numbers = np.concatenate([full, short])
        for number in numbers[done:]:
            yield BucketedStep(line[starts[number] : stops[number]], self._widths[buckets[number]])

    def _starts(self) -> np.ndarray:
        """Return where each step begins in the line of rows. If that is sorted, a short step takes the shortest."""
        steps = self._steps
        if self._groups_rows and steps.last:
            return np.append(0, steps.last + steps.size * np.arange(steps.full))
        return steps.size * np.arange(steps.steps)


def _rounded_up(lengths: np.ndarray) -> np.ndarray:
    """Round up to 4, 8, ..., 32, 40, 48, 56, 64, 80 and so on, so that similar data sets share their programs."""
    _, bits = np.frexp(lengths)
    multiples = np.maximum(_LEAST_MULTIPLE, 1 << np.maximum(0, bits - 3))
    return -(-lengths // multiples) * multiples


def _limits(longest_of_steps: np.ndarray, longest: int) -> list[int]:
    """Return the greatest length in each bucket, in order. Each new bucket is the one that spares the most padding."""
    candidates, counts = np.unique(np.minimum(_rounded_up(longest_of_steps), longest), return_counts=True)

    def padded_size(limits: list[int]) -> int:
        ordered = np.sort(limits)
        return int(ordered[np.searchsorted(ordered, candidates)] @ counts)

    limits = [longest]
    while len(limits) < MOST_BUCKETS:
        best = min(candidates.tolist(), key=lambda candidate: padded_size([*limits, candidate]))
        if padded_size([*limits, best]) > (1 - _LEAST_SAVING) * padded_size(limits):
            break
        limits.append(best)
    return sorted(limits)


def _in_shuffled_runs(numbers: np.ndarray, buckets: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the numbers of steps in a random order, in which a few steps of one bucket follow each other."""
    run_length = min(MOST_STEPS_IN_A_RUN, math.isqrt(len(numbers)))
    runs = []
    for bucket in np.unique(buckets):
        own = generator.permutation(numbers[buckets == bucket])
        runs += np.array_split(own, math.ceil(len(own) / run_length))
    return np.concatenate([runs[index] for index in generator.permutation(len(runs))])
