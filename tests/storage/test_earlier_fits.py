"""What a run of many fits or many epochs costs, and that it resumes from any of its checkpoints."""

import cProfile
import pstats
import shutil

import pytest
from helpers import files_of, hook, level_trainer, zeros

import fitkit as fk
from fitkit.history import history_from_checkpoint
from fitkit.storage.checkpoint_store import CheckpointStore


def loop_of_fits(directory, count):
    """Return the trainer, and the weight after each fit. A step lowers it by 1, and a fit has two."""
    trainer = level_trainer(2, zeros(2), directory=directory, if_exists="resume", validate_every_steps=3)
    weights = []
    for number in range(count):
        if number == 2:
            trainer.add_metric("mae")
        trainer.fit(1)
        weights.append(float(trainer.model.module.weight[...]))
    return trainer, weights


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    trainer, _ = loop_of_fits(directory, 9)
    return directory, trainer.history


@pytest.fixture
def checkpoints(finished, tmp_path):
    """The checkpoints of a copy of the finished run in `tmp_path`."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    return sorted((tmp_path / "checkpoints").iterdir())


def test_the_end_of_a_later_fit_takes_no_more_disk_than_that_of_an_earlier_one(checkpoints):
    sizes = [sum(map(len, files_of(path).values())) for path in checkpoints]
    assert sizes[5] < 1.05 * sizes[3]


def test_a_restarted_loop_sees_the_weights_and_the_history_of_each_fit(finished, checkpoints, tmp_path):
    before = files_of(tmp_path / "checkpoints")
    trainer, weights = loop_of_fits(tmp_path, 9)
    assert weights == [-2.0 * number for number in range(1, 10)]
    assert trainer.history == finished[1]
    assert files_of(tmp_path / "checkpoints") == before


def test_a_run_resumes_from_an_old_checkpoint_once_the_later_ones_are_gone(finished, checkpoints, tmp_path):
    for path in checkpoints[4:]:
        shutil.rmtree(path)
    steps = []
    trainer, _ = loop_of_fits(tmp_path, 4)
    trainer.fit(1, callbacks=[hook(on_epoch_begin=lambda run: steps.append(run.step))])
    assert steps == [8]
    assert trainer.history["loss"] == finished[1]["loss"][:5]
    assert list(trainer.history.validations) == [3, 6, 9]


def test_an_old_checkpoint_whose_earlier_fits_are_gone_is_passed_over(checkpoints, tmp_path):
    for path in [checkpoints[2], *checkpoints[4:]]:
        shutil.rmtree(path)
    with pytest.warns(fk.FitWarning, match="needs the last checkpoint of fit number 3"):
        _, weights = loop_of_fits(tmp_path, 3)
    assert weights == [-2, -4, -6]


@pytest.mark.parametrize("others_are_gone", [False, True])
def test_a_damaged_file_of_earlier_fits_costs_no_training(finished, checkpoints, tmp_path, others_are_gone):
    for path in checkpoints[-1:] if others_are_gone else checkpoints[-3:]:
        (path / "earlier.bin").write_bytes(b"damaged")
    for path in checkpoints[:-2] if others_are_gone else []:
        shutil.rmtree(path)
    loaded = CheckpointStore(tmp_path / "checkpoints").load_first(checkpoints[-1:], with_earlier_fits=True)
    assert len(loaded.state["fits"]) == 9
    assert history_from_checkpoint(loaded.state["history"]) == finished[1]


def test_an_old_checkpoint_keeps_the_history_of_a_fit_that_failed_before_its_first_save(tmp_path):
    trainer = level_trainer(2, directory=tmp_path)
    trainer.fit(1)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(1, callbacks=[hook(on_epoch_end=lambda run, scores: 1 / 0)])
    trainer.fit(1)
    store = CheckpointStore(tmp_path / "checkpoints")
    (store.paths()[-1] / "earlier.bin").unlink()
    loaded = store.load_first(store.paths()[-1:], with_earlier_fits=True)
    assert history_from_checkpoint(loaded.state["history"]) == trainer.history


def test_an_old_checkpoint_loads_without_the_others(checkpoints, tmp_path):
    for path in checkpoints[:3] + checkpoints[4:]:
        shutil.rmtree(path)
    model = level_trainer().model
    model.load(tmp_path)
    assert model.module.weight[...] == -8


def test_a_late_best_epoch_makes_no_more_calls_than_an_early_one(tmp_path):
    profiles = {10: cProfile.Profile(), 110: cProfile.Profile()}

    def profile_ten_epochs(run):
        if run.epoch - 10 in profiles:
            profiles[run.epoch - 10].disable()
        if run.epoch in profiles:
            profiles[run.epoch].enable()

    callbacks = [fk.Checkpoint(every_epochs=5), hook(on_epoch_begin=profile_ten_epochs)]
    level_trainer(1, directory=tmp_path).fit(120, callbacks=callbacks)
    # Some versions of Python profile the thread that writes, too, so only the encoding of the state is counted.
    early, late = (
        sum(counts[1] for (file, _, _), counts in pstats.Stats(profile).stats.items() if file.endswith("codec.py"))
        for profile in profiles.values()
    )
    assert 0 < late < 1.2 * early
