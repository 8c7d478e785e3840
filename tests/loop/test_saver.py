"""When a fit saves checkpoints, and which of them it keeps."""

import jax
import numpy as np
import pytest
from helpers import Level, level_trainer, quiet, zeros

import fitkit as fk


def steps_saved(directory):
    return [int(path.name.split("-")[-1]) for path in sorted((directory / "checkpoints").glob("*[0-9]"))]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (fk.Checkpoint(every_steps=5, keep_last=3, keep_best=0), [15, 20, 24]),
        (fk.Checkpoint(every_epochs=2, keep_last=9, keep_best=0), [8, 16, 24]),
        (fk.Checkpoint(every_epochs=5, keep_last=1, keep_best=2, monitor="loss", mode="max"), [4, 8, 24]),
        (fk.Checkpoint(every_seconds=1e6, keep_best=0), [24]),
    ],
)
def test_the_policy_decides_what_is_kept(tmp_path, policy, kept):
    level_trainer(directory=tmp_path).fit(6, callbacks=[policy])
    assert steps_saved(tmp_path) == kept


def test_the_clock_saves_within_an_epoch(tmp_path):
    policy = fk.Checkpoint(every_seconds=1e-9, keep_last=99)
    level_trainer(rows=9, directory=tmp_path, steps_per_call=2).fit(1, callbacks=[policy])
    assert steps_saved(tmp_path)[0] == 2


def test_the_best_epoch_is_never_missed_through_spacing(tmp_path):
    model = fk.compile(Level(), loss=lambda o, t: abs(o - t), optimizer="sgd", lr=1.0)
    quiet(model, (np.zeros(2), np.full(2, -99)), (np.zeros(2), np.full(2, -17)), directory=tmp_path).fit(40)
    assert len(steps_saved(tmp_path)) <= 3
    for which, weight in (("best", -17), ("last", -40)):
        model.load(tmp_path, which=which)
        assert model.module.weight[...] == weight


def test_nothing_bad_is_saved_after_a_non_finite_loss(tmp_path):
    model = fk.compile(Level(), loss=lambda o, t: o + 0 * jax.numpy.sqrt(abs(o + 6)), optimizer="sgd", lr=1.0)
    with pytest.raises(fk.NonFiniteLossError):
        quiet(model, zeros(9), batch_size=1, directory=tmp_path).fit(1, callbacks=[fk.Checkpoint(1)])
    assert (steps_saved(tmp_path), model.module.weight[...]) == ([5, 6], -6)
