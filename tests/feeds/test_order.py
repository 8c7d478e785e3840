import numpy as np
import pytest

from fitkit.feeds.order import BatchSpec, RowOrder


def steps_of(order):
    steps = []
    while not order.is_over:
        steps += order.take(2).tolist()
    return steps


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2, 3, 20])
def test_an_epoch_has_the_announced_number_of_steps(accumulate, drop_last):
    spec = BatchSpec(4, drop_last, accumulate=accumulate)
    for row_count in range(1, 40):
        announced = spec.steps_for(spec.batching(row_count).steps)
        assert len(steps_of(RowOrder(row_count, spec, epoch=1, done=0))) == announced


def test_a_shuffled_epoch_takes_every_row_once():
    rows = np.concatenate(steps_of(RowOrder(30, BatchSpec(4, seed=0), epoch=1, done=0))).tolist()
    assert sorted(rows) == list(range(30)) != rows


def test_an_epoch_goes_on_after_the_steps_that_are_done():
    spec = BatchSpec(4, seed=0, accumulate=2)
    assert steps_of(RowOrder(30, spec, epoch=2, done=3)) == steps_of(RowOrder(30, spec, epoch=2, done=0))[3:]
