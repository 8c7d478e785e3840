"""A run keeps one copy of its frozen weights: on the disk, and on the device."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT, files_of, hook, quiet
from stored_formats import X, Y, frozen_fit, frozen_model

import fitkit as fk

KERNEL = np.asarray(frozen_model().module.layers[0].kernel[...]).tobytes()


def copies_in(directory):
    return sum(content.count(KERNEL) for content in files_of(directory).values())


def stop_at(step):
    return hook(step, on_interval=lambda run: run.stop())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return frozen_fit(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def stopped(tmp_path):
    """Stop a run in `tmp_path`, and return the file of its frozen kernel."""
    frozen_fit(tmp_path, stop_at(7))
    (file,) = (tmp_path / "checkpoints" / "frozen").iterdir()
    return file


def test_all_checkpoints_and_their_best_weights_share_one_copy(tmp_path):
    frozen_fit(tmp_path, fk.Checkpoint(every_steps=2, keep_last=5), stop_at(7))
    frozen_fit(tmp_path, fk.Checkpoint(every_steps=2, keep_last=5))
    assert len(list(tmp_path.glob("checkpoints/*-step-*"))) >= 5
    assert copies_in(tmp_path) == 1


@pytest.mark.parametrize(
    "damage", [lambda file: None, lambda file: file.unlink(), lambda file: file.write_bytes(KERNEL[::-1])]
)
def test_a_run_resumes_exactly_even_if_the_file_is_damaged(stopped, unbroken, damage, tmp_path):
    damage(stopped)
    resumed = frozen_fit(tmp_path)
    assert resumed.history == unbroken.history
    assert resumed.model.predict(X).tobytes() == unbroken.model.predict(X).tobytes()
    assert stopped.read_bytes() == KERNEL


def test_loading_a_run_gives_a_model_the_frozen_weights_too(stopped, tmp_path):
    model = frozen_model()
    model.module.layers[0].kernel[...] *= 0
    model.load(tmp_path)
    assert np.asarray(model.module.layers[0].kernel[...]).tobytes() == KERNEL


def test_a_damaged_file_that_the_model_cannot_replace_is_named(stopped, tmp_path):
    stopped.write_bytes(KERNEL[::-1])
    model = frozen_model()
    model.module.layers[0].kernel[...] *= 0
    with pytest.raises(fk.CheckpointError, match=f"frozen weights in frozen/{stopped.name}"):
        frozen_fit(tmp_path, model=model)


def test_a_frozen_weight_that_a_callback_edits_is_stored_anew_and_the_old_file_goes(tmp_path):
    def halve(run):
        run.module.layers[0].kernel[...] *= 0.5

    trainer = quiet(frozen_model(), (X, Y), batch_size=4, directory=tmp_path)
    trainer.fit(1, callbacks=[fk.Checkpoint(every_steps=1, keep_last=1, keep_best=0), hook(3, on_interval=halve)])
    (file,) = (tmp_path / "checkpoints" / "frozen").iterdir()
    assert file.read_bytes() == (np.frombuffer(KERNEL, np.float32) / 2).tobytes()


def test_overwriting_a_run_removes_its_frozen_weights(stopped, tmp_path):
    model = fk.compile(frozen_model().module.layers[0], loss="cross_entropy")
    quiet(model, (X, np.arange(20)), directory=tmp_path, if_exists="overwrite").fit(1)
    assert not stopped.parent.exists()


def test_training_makes_no_copy_of_a_frozen_weight_and_no_state_for_it():
    def count_arrays(*_):
        counts.append(len({array.unsafe_buffer_pointer() for array in jax.live_arrays() if array.shape == (4, 256)}))

    counts = []
    model = frozen_model()
    count_arrays()
    trainer = quiet(model, (X, Y), batch_size=4)
    trainer.fit(2, callbacks=[hook(on_steps=count_arrays)])
    assert max(counts[1:]) <= counts[0]
    assert {leaf.shape for leaf in jax.tree.leaves(trainer.optimizer_state)} == {(), (3,), (256, 3)}


def test_the_summary_counts_what_trains():
    assert frozen_model().summary(X).endswith("2,051 parameters, 0 other values, 0.0082 MB; 771 trainable parameters")


@pytest.mark.parametrize("example", sorted(ROOT.glob("tests/stored/frozen-*")), ids=lambda path: path.name)
def test_a_stored_run_with_frozen_weights_resumes(example, tmp_path):
    resumed = frozen_fit(shutil.copytree(example / "run", tmp_path / "run"))
    np.testing.assert_allclose(resumed.history.steps["loss"], json.loads((example / "losses.json").read_text()), 1e-4)
