"""Resuming a run whose files are lost or damaged."""

import shutil

import numpy as np
import pytest
from helpers import (
    files_of,
    hook,
    level_trainer,
    net_trainer,
)

import fitkit as fk


def trainer_in(directory):
    return level_trainer(directory=directory, if_exists="resume", callbacks=[fk.Checkpoint(every_epochs=1)])


def test_lost_files_are_never_passed_over_in_silence(tmp_path):
    whole = trainer_in(tmp_path).fit(2).history
    (tmp_path / "run.json").write_text((tmp_path / "run.json").read_text()[:60])
    (tmp_path / "events.jsonl").unlink()
    with pytest.warns(fk.FitWarning, match="gap"):
        assert trainer_in(tmp_path).fit(2).history == whole
    max(tmp_path.glob("checkpoints/*/manifest.json")).write_text("")
    with pytest.warns(fk.FitWarning, match="may have been the best"):
        trainer_in(tmp_path).model.load(tmp_path, which="best")


def test_a_run_whose_checkpoints_are_gone_is_refused(tmp_path):
    level_trainer(directory=tmp_path).fit(1)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(fk.CheckpointError, match="checkpoints are gone"):
        level_trainer(directory=tmp_path, if_exists="resume").fit(1)


def flip_a_bit(path, generator):
    data = bytearray(path.read_bytes())
    data[generator.integers(len(data))] ^= 1 << int(generator.integers(8))
    path.write_bytes(data)


def cut_short(path, generator):
    path.write_bytes(path.read_bytes()[: generator.integers(path.stat().st_size)])


def delete(path, generator):
    path.unlink()


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, delete])
def test_damage_to_any_file_falls_back_to_the_checkpoint_before(tmp_path, damage):
    whole = trainer_in(tmp_path).fit(3).history
    generator = np.random.default_rng(0)
    model = level_trainer().model
    for path, content in files_of(max((tmp_path / "checkpoints").iterdir())).items():
        damage(path, generator)
        with pytest.warns(fk.FitWarning, match="damaged"):
            model.load(tmp_path)
        assert model.module.weight[...] == -8
        path.write_bytes(content)
    damage(path, generator)
    with pytest.warns(fk.FitWarning, match="Using 000002-step-8"):
        assert trainer_in(tmp_path).fit(3).history == whole == fk.History.load(tmp_path)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, delete])
def test_a_run_with_every_checkpoint_damaged_is_refused_untouched(tmp_path, damage):
    trainer_in(tmp_path).fit(3)
    generator = np.random.default_rng(0)
    for path in tmp_path.glob("checkpoints/*/state.json"):
        damage(path, generator)
    before = files_of(tmp_path)
    with pytest.raises(fk.CheckpointError, match="Every checkpoint"):
        trainer_in(tmp_path).fit(3)
    assert files_of(tmp_path) == before


def test_a_time_limit_holds_when_the_head_fits_checkpoint_is_gone(tmp_path):
    def run():
        trainer = net_trainer(directory=tmp_path, if_exists="resume")
        return trainer.fine_tune(2, "head", callbacks=[fk.TimeLimit(600), hook(10, on_interval=lambda run: run.stop())])

    run()
    shutil.rmtree(next((tmp_path / "checkpoints").glob("*-step-7")))
    with pytest.warns(fk.FitWarning, match="missing or damaged"):
        assert run().history.epochs == [1, 2]
