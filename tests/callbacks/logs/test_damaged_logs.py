"""Damage to a run's logs is told, and never blocks a resume or costs a checkpoint."""

import random
import shutil
import warnings

import numpy as np
import pytest
from helpers import hook, level_trainer, zeros

import fitkit as fk
from fitkit.cli import main


def trainer_in(directory):
    return level_trainer(valid=zeros(2), directory=directory, if_exists="resume")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    trainer_in(directory).fit(3, callbacks=[hook(9, on_interval=lambda run: run.stop())])
    return directory


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def test_no_flipped_bit_changes_the_history_in_silence(run):
    log, whole, generator = run / "events.jsonl", fk.History.load(run), random.Random(0)
    content = log.read_bytes()
    for place in generator.sample(range(len(content) - 1), 500):
        log.write_bytes(content[:place] + bytes([content[place] ^ 1 << generator.randrange(8)]) + content[place + 1 :])
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            try:
                history = fk.History.load(run)
            except ValueError:
                assert place <= content.index(b"\n")
                continue
        assert told or history == whole, place


def test_a_damaged_step_is_nan_and_the_others_keep_their_places(run):
    replace_in(run / "events.jsonl", b'"loss":-2,', b'"loss":-7,')
    with pytest.warns(fk.FitWarning, match="damaged at line 6"):
        np.testing.assert_array_equal(fk.History.load(run).steps["loss"], [0, -1, np.nan, -3, -4, -5, -6, -7, -8])


def test_the_summary_command_tells_of_a_damaged_step(run, capsys):
    replace_in(run / "events.jsonl", b'"loss":-2,', b'"loss":-7,')
    assert main(["summary", str(run)]) == 0
    assert "damaged at line 6" in capsys.readouterr().err


def write_zeros(path, start, count):
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(len(content[start : start + count])) + content[start + count :])


DAMAGE = {
    "a flipped digit": lambda run: replace_in(run / "events.jsonl", b'"loss":-2,', b'"loss":-7,'),
    "a flipped version": lambda run: replace_in(run / "events.jsonl", b'"version": 1', b'"version": 3'),
    "zeros at the start": lambda run: write_zeros(run / "events.jsonl", 0, 512),
    "zeros in the middle": lambda run: write_zeros(run / "events.jsonl", 900, 512),
    "zeros to the end": lambda run: write_zeros(run / "events.jsonl", 900, 10**6),
    "no event log": lambda run: (run / "events.jsonl").unlink(),
    "no run.json": lambda run: (run / "run.json").unlink(),
    "zeros in run.json": lambda run: write_zeros(run / "run.json", 0, 10**6),
    "only checkpoints": lambda run: [path.unlink() for path in run.iterdir() if path.is_file()],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_tells_of_damage_once_and_mends_it(run, damage):
    DAMAGE[damage](run)
    with pytest.warns(fk.FitWarning, match="had damage") as caught:
        history = trainer_in(run).fit(3).history
    assert (len(caught), history.steps["loss"].tolist()) == (1, [-step for step in range(12)])
    assert fk.History.load(run) == history == trainer_in(run).fit(3).history


def test_logs_that_are_deleted_in_mid_fit_cost_no_checkpoint(tmp_path):
    def delete(run):
        for name in ("events.jsonl", "epochs.csv", "fitkit.log"):
            (tmp_path / name).unlink()

    trainer = trainer_in(tmp_path)
    with pytest.warns(fk.FitWarning, match="was deleted"):
        history = trainer.fit(3, callbacks=[hook(7, on_interval=delete)]).history
    assert fk.History.load(tmp_path) == history
    assert len((tmp_path / "epochs.csv").read_text().splitlines()) == 4
    assert list(tmp_path.glob("checkpoints/*-step-12"))
