"""Each tracker's output, read with the real tool's reader, after a crash and a resume."""

import pytest
from helpers import hook, level_trainer, zeros

import fitkit as fk


def crash_and_resume(directory, make_tracker):
    def trainer(tracker):
        return level_trainer(
            valid=zeros(2), directory=directory, if_exists="resume", callbacks=[tracker, fk.Checkpoint(5)]
        )

    with pytest.raises(ZeroDivisionError):
        trainer(make_tracker()).fit(3, callbacks=[hook(9, on_interval=lambda run: 1 / 0)])
    tracker = make_tracker()
    resumed = trainer(tracker)
    resumed.fit(3)
    resumed.evaluate_all({"held out": zeros(2), "../up": zeros(2)})
    return tracker


def check(points, names):
    assert points("step/loss") == [(step + 1, -step) for step in range(12)]
    assert points("val_loss") == [(4, -4), (8, -8), (12, -12)]
    assert points("held out/loss") == [(12, -12)]
    assert not any(".." in name for name in names)


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume(tmp_path, fk.TensorBoard)
    reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    check(lambda tag: [(event.step, event.value) for event in reader.Scalars(tag)], reader.Tags()["scalars"])


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    run_id = crash_and_resume(tmp_path / "run", lambda: fk.MLflow(uri)).run_id
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("fitkit").experiment_id])
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    check(lambda key: [(point.step, point.value) for point in client.get_metric_history(run_id, key)], run.data.metrics)


def test_a_validation_within_an_epoch_is_sent_too(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    level_trainer(valid=zeros(2), validate_every_steps=3, callbacks=[fk.TensorBoard(tmp_path)]).fit(2)
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("step/val_loss")
    assert [(point.step, point.value) for point in points] == [(3, -3), (6, -6)]
