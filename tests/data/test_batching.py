"""Cutting an epoch's rows into batches."""

import itertools

import numpy as np

from fitkit.data.batching import Batching


def small_epochs():
    """Yield the number of rows, the batch size and the batches of many small epochs."""
    for rows, size in itertools.product(range(1, 30), range(1, 12)):
        batching = Batching.of(rows, size)
        yield rows, size, [batching.indices(None, first, 1)[0] for first in range(batching.steps)]


def test_batches_hold_every_row_once():
    for rows, _, batches in small_epochs():
        assert np.concatenate(batches).tolist() == list(range(rows))


def test_no_row_is_left_alone_in_a_batch():
    for rows, size, batches in small_epochs():
        assert min(map(len, batches)) > 1 or 1 in (rows, size)


def test_only_the_last_batch_has_another_size():
    for _, size, batches in small_epochs():
        assert all(len(batch) == size for batch in batches[:-1])
