import csv
import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import blobs, hook, level_trainer, logs_of, net_trainer, zeros

import fitkit as fk


class Verdict(fk.metrics.Metric):
    name = '=a,"b"\n../c'

    def measure(self, batch):
        return {}

    def compute(self, totals):
        return "=1+1"


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A run of two fits and an evaluation, with the second fit's result."""
    directory = tmp_path_factory.mktemp("run")
    trainer = net_trainer(directory=directory, label="first")
    trainer.fit(2)
    result = trainer.add_metric(Verdict()).fit(1)
    trainer.evaluate_all({"../held out": blobs(9)})
    return SimpleNamespace(directory=directory, history=trainer.history, result=result)


def test_the_history_is_read_back_from_the_log(logged):
    assert fk.History.load(logged.directory) == logged.history


def test_a_run_writes_only_the_documented_files(logged):
    names = sorted(path.name for path in logged.directory.iterdir())
    assert names == [".fitkit.lock", "checkpoints", "epochs.csv", "events.jsonl", "fitkit.log", "run.json"]


def test_run_json_records_how_the_run_began(logged):
    stored = json.loads((logged.directory / "run.json").read_text())
    assert stored["settings"]["batch_size"] == 8
    assert stored["versions"]["fitkit"] == fk.__version__


def test_the_event_log_is_strict_json(logged):
    lines = (logged.directory / "events.jsonl").read_text().splitlines()
    header, *events = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert header["version"] == 1
    assert events[0]["label"] == "first"
    assert events[-1]["summary"] == logged.result.summary()


def rows_of_epochs_csv(directory):
    with (directory / "epochs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_has_each_epochs_scores(logged):
    assert [float(row["val_loss"]) for row in rows_of_epochs_csv(logged.directory)] == logged.history["val_loss"]


def test_the_csv_escapes_text_that_a_spreadsheet_would_run(logged):
    assert [row["'" + Verdict.name] for row in rows_of_epochs_csv(logged.directory)] == ["nan", "nan", "'=1+1"]


def test_the_application_log_has_the_summary(logged):
    assert logged.result.summary() in (logged.directory / "fitkit.log").read_text()


def test_the_log_is_readable_while_it_grows(tmp_path):
    seen = []
    watcher = hook(3, on_interval=lambda run: seen.append(len(fk.History.load(tmp_path).steps["loss"])))
    level_trainer(directory=tmp_path).fit(2, callbacks=[watcher])
    assert seen == [3, 6]


def test_a_log_is_readable_wherever_it_is_cut_off(tmp_path):
    pauses = hook(3, on_interval=lambda run: None)  # They spread an epoch's steps over several lines.
    level_trainer(directory=tmp_path).fit(2, callbacks=[pauses])
    log = tmp_path / "events.jsonl"
    whole = log.read_bytes()
    for size in range(0, len(whole), 37):
        log.write_bytes(whole[:size])
        losses = fk.History.load(tmp_path).steps["loss"]
        assert np.array_equal(losses, -np.arange(len(losses)))


def test_a_newer_log_is_refused(logged, tmp_path):
    whole = (logged.directory / "events.jsonl").read_bytes()
    (tmp_path / "events.jsonl").write_bytes(whole.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        fk.History.load(tmp_path)


def test_the_application_log_leaves_the_root_logger_alone(tmp_path, caplog):
    logger = logging.getLogger("fitkit")
    before = (logging.root.level, list(logging.root.handlers))
    speak = hook(on_epoch_begin=lambda run: (logger.info("aside"), logger.warning("mind")))
    level_trainer(directory=tmp_path).fit(1, callbacks=[speak])
    assert "INFO aside" in (tmp_path / "fitkit.log").read_text()
    assert caplog.messages == ["mind"]
    assert (logging.root.level, logging.root.handlers) == before
    assert (logger.level, logger.handlers, logger.propagate) == (0, [], True)


@pytest.fixture
def first(tmp_path):
    """A trainer that has left a run of two epochs in `tmp_path`, beside some files of the user's."""
    trainer = level_trainer(directory=tmp_path)
    trainer.fit(2)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "checkpoints" / "mine").mkdir()
    return trainer


def test_an_existing_run_is_refused_with_both_ways_out(first, tmp_path):
    with pytest.raises(FileExistsError, match=r'"resume".*"overwrite"'):
        level_trainer(directory=tmp_path)


def test_resuming_a_finished_run_gives_its_history(first, tmp_path):
    assert level_trainer(directory=tmp_path, if_exists="resume").fit(2).history == first.history


def test_a_refused_fit_overwrites_nothing(first, tmp_path):
    with pytest.raises(ValueError, match="validation set"):
        level_trainer(directory=tmp_path, if_exists="overwrite").fit_with_early_stopping(1)
    assert fk.History.load(tmp_path).epochs == [1, 2]


def test_overwriting_removes_only_what_the_earlier_run_wrote(first, tmp_path):
    level_trainer(directory=tmp_path, if_exists="overwrite").fit(1)
    assert fk.History.load(tmp_path).epochs == [1]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["000001-step-4", "mine"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_trainer_whose_run_was_overwritten_cannot_go_on(first, tmp_path):
    level_trainer(directory=tmp_path, if_exists="overwrite").fit(1)
    with pytest.raises(FileExistsError, match="has been changed"):
        first.fit(1)


def test_a_foreign_file_with_a_runs_name_is_not_overwritten(tmp_path):
    (tmp_path / "epochs.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="no fitkit run"):
        level_trainer(directory=tmp_path, if_exists="overwrite")


def test_a_directory_below_a_file_is_refused(tmp_path):
    (tmp_path / "epochs.csv").write_text("mine")
    with pytest.raises(OSError, match="cannot be written"):
        level_trainer(directory=tmp_path / "epochs.csv" / "run")


def test_a_second_fit_in_a_locked_directory_is_refused_before_step_one(tmp_path):
    rival = level_trainer(directory=tmp_path / "run", if_exists="overwrite")
    with pytest.raises(OSError, match="Another fit"):
        level_trainer(directory=tmp_path / "run").fit(1, callbacks=[hook(on_epoch_begin=lambda run: rival.fit(1))])
    assert rival.state.step == 0


def test_nothing_is_written_without_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    level_trainer(valid=zeros(2)).fit_with_early_stopping(2)
    with pytest.raises(ValueError, match="directory"):
        level_trainer().fit(1, callbacks=[fk.Checkpoint()])
    assert not list(tmp_path.iterdir())


def test_each_epochs_end_logs_the_best_epoch_so_far(tmp_path):
    level_trainer(valid=zeros(2), directory=tmp_path).fit(2)
    assert [event["best_epoch"] for event in logs_of(tmp_path)[0] if event.get("event") == "epoch_end"] == [1, 2]
