"""Evaluating several named sets in one call."""

import pytest
from helpers import blobs, hook, net_trainer, same_bits, weights_of, zeros

import fitkit as fk


def test_named_sets_score_in_order_as_if_alone():
    trainer = net_trainer()
    sets = {"z": blobs(9, 2), "a": blobs(30, 3)}
    for scorer in (trainer, trainer.model):
        together = scorer.evaluate_all(sets)
        assert list(together.items()) == [(name, scorer.evaluate(data)) for name, data in sets.items()]


def test_a_set_that_does_not_fit_is_named():
    with pytest.raises(fk.ShapeError, match="inputs of 'bad'"):
        net_trainer().evaluate_all({"z": blobs(9, 2), "a": blobs(30, 3), "bad": zeros(3)})


def test_sets_without_names_are_refused():
    with pytest.raises(fk.DataError, match="dict of named sets"):
        net_trainer().evaluate_all([blobs()])


def test_an_evaluation_has_the_events_of_training():
    events, blocks = [], []
    listener = hook(
        on_evaluate_begin=lambda run: events.append(
            (run.label, run.splits["a"].steps, run.splits["a"].scores["accuracy"].higher_is_better)
        ),
        on_split_begin=lambda run, split: events.append(split),
        on_steps=lambda run, steps: blocks.append(steps),
        on_split_end=lambda run, split, scores: events.append(scores),
        on_evaluate_end=lambda run, result: events.append(result),
    )
    result = net_trainer(callbacks=[listener], label="trial 1").evaluate_all({"a": blobs(20)})
    assert events == [("trial 1", 3, True), "a", result["a"], result]
    assert (sum(block.rows for block in blocks), blocks[-1].done, blocks[-1].scores) == (20, 3, result["a"])
    usage = blocks[-1].usage
    assert usage.rows_per_second > 0 and usage.memory > 1e7 and usage.cpu_percent >= 0


def test_evaluating_inside_a_callback_disturbs_nothing(tmp_path):
    plain, busy, seen, splits = net_trainer(0.3), net_trainer(0.3, directory=tmp_path), [], []

    def look(run, *_):
        seen.append(busy.evaluate()["loss"])
        busy.get_preds()

    plain.fit(2)
    looker = hook(5, on_interval=look, on_steps=look, on_epoch_end=look, on_split_begin=lambda run, s: splits.append(s))
    with pytest.warns(fk.FitWarning, match="used in on_steps"):
        busy.fit(2, callbacks=[looker])
    assert busy.history == plain.history == fk.History.load(tmp_path)
    assert same_bits(weights_of(busy.model.module), weights_of(plain.model.module))
    assert (seen[-1], splits) == (plain.history["val_loss"][-1], ["train", "valid"] * 2)
