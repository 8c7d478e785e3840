"""A run that the script or this release cannot continue is refused."""

import json

import jax
import optax
import pytest
from helpers import (
    Level,
    Net,
    blobs,
    files_of,
    level_trainer,
    quiet,
    same_bits,
    weights_of,
    zeros,
)

import fitkit as fk


def test_a_changed_large_constant_is_a_difference(tmp_path):
    def attempt(scale):
        table = jax.numpy.full(70_000, scale)
        model = fk.compile(Level(), loss=lambda o, t: o * table[t.astype(int)])
        quiet(model, zeros(2), directory=tmp_path, if_exists="resume").fit(1)

    attempt(1.0)
    attempt(1.0)
    with pytest.raises(fk.CheckpointError, match="constant"):
        attempt(5.0)


def test_any_other_change_is_listed_without_touching_the_run(tmp_path):
    def attempt(net=None, data=None, momentum=0.9, epochs=2, max_lr=0.01, **options):
        model = fk.compile(net or Net(0.1), loss="cross_entropy", optimizer=lambda lr: optax.sgd(lr, momentum))
        trainer = quiet(
            model, data or blobs(16), directory=tmp_path, if_exists="resume", **{"batch_size": 8, **options}
        )
        trainer.fit_one_cycle(epochs, max_lr)

    attempt()
    before, (x, y), net = files_of(tmp_path), blobs(16), Net(0.1, seed=3)
    x[15, 3] += 1
    weights = weights_of(net)
    for changes, parts in [
        ({"net": net, "batch_size": 4, "seed": 1}, ["batch_size: was 8, is now 4", "seed: was 0, is now 1"]),
        ({"net": Net(0.1, width=9)}, ["head.kernel: was float32 (8, 3), is now float32 (9, 3)"]),
        ({"net": Net(0.2)}, ["a layer's setting"]),
        ({"data": (x, y)}, ["train data x"]),
        ({"momentum": 0.8}, ["optimizer"]),
        ({"epochs": 3, "max_lr": 0.1}, ["epochs: was 2, is now 3", "rates"]),
        ({"callbacks": [fk.EarlyStopping(monitor="loss")]}, ["callback EarlyStopping"]),
    ]:
        with pytest.raises(fk.CheckpointError) as caught:
            attempt(**changes)
        assert all(part in str(caught.value) for part in parts), caught.value
    assert files_of(tmp_path) == before
    assert same_bits(weights_of(net), weights)


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    level_trainer(directory=tmp_path).fit(2)
    manifest = max(tmp_path.glob("checkpoints/*/manifest.json"))
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 9}))
    with pytest.raises(fk.CheckpointError, match="Upgrade fitkit"):
        level_trainer(directory=tmp_path, if_exists="resume").fit(2)
