"""How stops, failing metrics and a failing device end a fit or an evaluation."""

import os
import re
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import Level, hook, level_trainer, mean_output, quiet, zeros

import fitkit as fk


class Fragile(fk.metrics.Metric):
    """Fails once its batches are of the validation set, whose targets are 1."""

    def __init__(self, name, stage="compute"):
        self.name, self.stage = name, stage

    def measure(self, batch):
        return {"sum": batch.targets.sum()} if self.stage != "measure" else 1 / 0

    def merge(self, totals, batches):
        return 1 / 0 if self.stage == "merge" else super().merge(totals, batches)

    def compute(self, totals):
        return 1 / 0 if self.stage == "compute" and totals["sum"] else 0.0


ONES = (np.zeros(2), np.ones(2))


def test_one_request_stops_all_who_share_it_but_no_later_fit():
    shared, results, started = fk.Interrupter(), [], threading.Barrier(3)
    trainers = [level_trainer(rows=100, interrupter=shared) for _ in range(2)]
    begin = [hook(on_fit_begin=lambda run: started.wait(60))]
    threads = [threading.Thread(target=lambda t=t: results.append(t.fit(10**7, callbacks=begin))) for t in trainers]
    for thread in threads:
        thread.start()
    started.wait(60)
    trainers[0].stop("home time")
    for thread in threads:
        thread.join()
    assert [result.stop_reason for result in results] == ["home time"] * 2 == [shared.interruption] * 2
    assert trainers[1].fit(1).stop_reason is None


def test_early_stopping_ends_only_its_own_fit():
    shared = fk.Interrupter()
    inner = level_trainer(valid=zeros(2), interrupter=shared)
    nested = hook(on_epoch_begin=lambda run: inner.fit_with_early_stopping(9, 1, min_delta=100))
    assert level_trainer(interrupter=shared).fit(2, callbacks=[nested]).stop_reason is None
    assert inner.state.epoch == 4


def test_a_failure_in_another_thread_reaches_the_caller_even_if_a_stop_follows():
    trainer = level_trainer()

    def fail_elsewhere(run):
        thread = threading.Thread(target=trainer.interrupter.fail, args=(OSError("worker"),))
        thread.start()
        thread.join()
        run.stop("too late")

    with pytest.raises(OSError, match="worker"):
        trainer.fit(3, callbacks=[hook(2, on_interval=fail_elsewhere)])
    assert (trainer.state.step, trainer.interrupter.interruption) == (2, None)


@pytest.fixture(
    params=[("measure", "train", 0), ("merge", "train", 4), ("compute", "valid", 4)], ids=lambda case: case[0]
)
def metric_failure(request, tmp_path):
    """A fit in which two metrics failed at one stage, with the split and the step count at which they should."""
    stage, split, steps = request.param
    metrics = [Fragile("one", stage), Fragile("two", stage)]
    trainer = level_trainer(valid=ONES, directory=tmp_path, steps_per_call=4)
    for metric in metrics:
        trainer.add_metric(metric)
    results = []
    with pytest.raises(fk.MetricError) as caught:
        trainer.fit(3, callbacks=[hook(on_fit_end=lambda run, result: results.append(result))])
    return SimpleNamespace(
        trainer=trainer, metrics=metrics, error=caught.value, results=results, split=split, steps=steps
    )


def test_failing_metrics_are_all_named(metric_failure):
    error = metric_failure.error
    told = "\n".join([str(error), *getattr(error, "__notes__", ())])
    assert re.search(rf"(?s)'one' failed on '{metric_failure.split}'.*'two'", told)
    assert (error.metric, error.metrics, error.split) == ("one", ("one", "two"), metric_failure.split)
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_trainer_survives_failing_metrics(metric_failure, tmp_path):
    trainer = metric_failure.trainer
    expected_ends = [(metric_failure.error, None)] if metric_failure.steps else []
    assert [(result.error, result.stop_reason) for result in metric_failure.results] == expected_ends
    assert len(trainer.history.steps["loss"]) == trainer.state.step == metric_failure.steps
    assert not any(str(tmp_path) in os.path.realpath(f"/dev/fd/{n}") for n in os.listdir("/dev/fd"))
    for metric in metric_failure.metrics:
        metric.stage = None
    trainer.fit(1)
    assert fk.History.load(tmp_path) == trainer.history


@pytest.mark.parametrize(("split", "steps"), [("train", 4), ("valid", 8)])
def test_a_failed_device_is_one_sync_error(split, steps):
    armed = []

    def on_host(targets):
        if armed and targets[0] == (split == "valid"):
            raise RuntimeError("the device is gone")
        return targets

    def loss(outputs, targets):
        return outputs + 0 * jax.pure_callback(on_host, targets, targets)

    trainer = quiet(
        fk.compile(Level(), loss=loss, optimizer="sgd", lr=1.0), zeros(4), ONES, batch_size=1, steps_per_call=1
    )
    with pytest.raises(fk.SyncError, match="the device is gone") as caught:
        trainer.fit(3, callbacks=[hook(on_epoch_end=lambda run, scores: armed.append(True))])
    assert caught.value.split == split
    assert not any("Also failed" in note for note in getattr(caught.value, "__notes__", ()))
    assert -trainer.model.module.weight[...] == trainer.state.step == steps
    armed.clear()
    assert trainer.fit(1).history.epochs == [2]


def test_evaluate_all_does_not_go_on_after_a_failure():
    events = []
    listener = hook(
        on_split_begin=lambda run, split: events.append(split), on_evaluate_end=lambda run, r: events.append(list(r))
    )
    model = fk.compile(Level(), loss=mean_output, metrics=[Fragile("m")])
    with pytest.raises(fk.MetricError) as caught:
        model.evaluate_all({"a": zeros(2), "b": ONES, "c": zeros(2)}, callbacks=[listener])
    assert (caught.value.split, events) == ("b", ["a", "b", ["a"]])


def test_a_stopped_evaluation_has_no_partial_scores():
    stop = hook(on_split_begin=lambda run, split: split != "a" and run.stop("enough"))
    trainer = level_trainer(callbacks=[stop])
    result = trainer.evaluate_all({"a": zeros(2), "b": zeros(2)})
    assert (list(result), result.stop_reason) == (["a"], "enough")
    with pytest.raises(KeyError, match="enough"):
        trainer.evaluate(zeros(2))["loss"]
