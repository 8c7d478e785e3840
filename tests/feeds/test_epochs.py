"""Which rows an epoch trains on, in which order, and in how many batches."""

import numpy as np
import pytest
from flax import nnx
from helpers import Identity, level_trainer, mean_output, quiet

import fitkit as fk


def rows_seen(**options):
    model = fk.compile(Identity(), loss=mean_output)
    history = quiet(model, (np.arange(12.0), np.zeros(12)), batch_size=1, **options).fit(2).history
    return history.steps["loss"].reshape(2, 12).tolist()


def test_every_row_is_seen_once_an_epoch_in_a_seeded_order():
    first, second = rows_seen(seed=1)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert rows_seen(seed=1) == [first, second] != rows_seen(seed=2)
    assert rows_seen(shuffle=False) == [list(range(12))] * 2


@pytest.mark.parametrize(
    ("rows", "size", "drop_last", "steps"), [(3, 8, False, 1), (5, 4, False, 1), (7, 4, False, 2), (7, 4, True, 1)]
)
def test_steps_in_an_epoch(rows, size, drop_last, steps):
    trainer = level_trainer(rows, batch_size=size, drop_last=drop_last)
    trainer.fit(1)
    assert trainer.state.step == -trainer.model.module.weight[...] == steps


def test_the_last_batch_is_not_padded():
    norm = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
    x = np.array([[-1.0], [1], [-1], [1], [4], [8]])
    quiet(fk.compile(norm, loss="mse"), (x, x), batch_size=4, shuffle=False).fit(1)
    assert norm.mean[0] == pytest.approx(0.6)
