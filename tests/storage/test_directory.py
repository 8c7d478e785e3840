import csv
import json
import logging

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


def test_a_run_is_logged_and_read_back(tmp_path):
    trainer = net_trainer(directory=tmp_path, label="first")
    trainer.fit(2)
    result = trainer.add_metric(Verdict()).fit(1)
    trainer.evaluate_all({"../held out": blobs(9)})
    assert fk.History.load(tmp_path) == trainer.history
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".fitkit.lock",
        "checkpoints",
        "epochs.csv",
        "events.jsonl",
        "fitkit.log",
        "run.json",
    ]
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["settings"]["batch_size"], stored["versions"]["fitkit"]) == (8, fk.__version__)
    header, *events = (
        json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "events.jsonl").read_text().splitlines()
    )
    assert (header["version"], events[0]["label"], events[-1]["summary"]) == (1, "first", result.summary())
    with (tmp_path / "epochs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["val_loss"]) for row in rows] == trainer.history["val_loss"]
    assert [row["'" + Verdict.name] for row in rows] == ["nan", "nan", "'=1+1"]
    assert result.summary() in (tmp_path / "fitkit.log").read_text()


def test_the_log_is_readable_while_it_grows_and_when_cut_off(tmp_path):
    seen = []
    watcher = hook(3, on_interval=lambda run: seen.append(len(fk.History.load(tmp_path).steps["loss"])))
    level_trainer(directory=tmp_path).fit(2, callbacks=[watcher])
    assert seen == [3, 6]
    log = tmp_path / "events.jsonl"
    whole = log.read_bytes()
    for size in range(0, len(whole), 37):
        log.write_bytes(whole[:size])
        losses = fk.History.load(tmp_path).steps["loss"]
        assert np.array_equal(losses, -np.arange(len(losses)))
    log.write_bytes(whole.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        fk.History.load(tmp_path)


def test_the_application_log_leaves_the_root_logger_alone(tmp_path, caplog):
    logger, before = logging.getLogger("fitkit"), (logging.root.level, list(logging.root.handlers))
    speak = hook(on_epoch_begin=lambda run: (logger.info("aside"), logger.warning("mind")))
    level_trainer(directory=tmp_path).fit(1, callbacks=[speak])
    assert "INFO aside" in (tmp_path / "fitkit.log").read_text()
    assert caplog.messages == ["mind"]
    assert (logging.root.level, logging.root.handlers) == before
    assert (logger.level, logger.handlers, logger.propagate) == (0, [], True)


def test_running_a_cell_again_names_both_ways_out_and_both_work(tmp_path):
    first = level_trainer(directory=tmp_path)
    first.fit(2)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "checkpoints" / "mine").mkdir()
    with pytest.raises(FileExistsError, match=r'"resume".*"overwrite"'):
        level_trainer(directory=tmp_path)
    assert level_trainer(directory=tmp_path, if_exists="resume").fit(2).history == first.history
    with pytest.raises(ValueError, match="validation set"):
        level_trainer(directory=tmp_path, if_exists="overwrite").fit_with_early_stopping(1)
    assert fk.History.load(tmp_path).epochs == [1, 2]
    level_trainer(directory=tmp_path, if_exists="overwrite").fit(1)
    assert fk.History.load(tmp_path).epochs == [1]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["000001-step-4", "mine"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(FileExistsError, match="has been changed"):
        first.fit(1)


def test_unusable_directories_are_refused_before_step_one(tmp_path):
    (tmp_path / "epochs.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="no fitkit run"):
        level_trainer(directory=tmp_path, if_exists="overwrite")
    with pytest.raises(OSError, match="cannot be written"):
        level_trainer(directory=tmp_path / "epochs.csv" / "run")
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
