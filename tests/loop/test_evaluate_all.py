import pytest
from helpers import blobs, hook, level_trainer, net_trainer, same_bits, weights_of, zeros

import fitkit as fk


def test_named_sets_score_as_if_alone_and_in_order():
    trainer, sets = net_trainer(), {"z": blobs(9, 2), "a": blobs(30, 3)}
    for scorer in (trainer, trainer.model):
        together = scorer.evaluate_all(sets)
        assert list(together.items()) == [(name, scorer.evaluate(data)) for name, data in sets.items()]
    with pytest.raises(fk.ShapeError, match="inputs of 'bad'"):
        trainer.evaluate_all({**sets, "bad": zeros(3)})
    with pytest.raises(fk.DataError, match="dict of named sets"):
        trainer.evaluate_all([blobs()])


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
    busy.fit(
        2,
        callbacks=[
            hook(5, on_interval=look, on_steps=look, on_epoch_end=look, on_split_begin=lambda run, s: splits.append(s))
        ],
    )
    assert busy.history == plain.history == fk.History.load(tmp_path)
    assert same_bits(weights_of(busy.model.module), weights_of(plain.model.module))
    assert (seen[-1], splits) == (plain.history["val_loss"][-1], ["train", "valid"] * 2)


def test_the_summary_has_the_extremes_with_test_sets_merged_in(capfd):
    trainer = level_trainer(rows=2, valid=zeros(2), progress=True)
    result = trainer.fit(3)
    assert result.summary() in capfd.readouterr().out
    evaluation = trainer.evaluate_all({"test": zeros(2)})
    assert capfd.readouterr().out == "test  loss -6.0000\n"
    summary = result.summary()
    assert summary.rows == [
        ("train", "loss", -4.5, 3, -0.5, 1),
        ("valid", "loss", -6, 3, -2, 1),
        ("test", "loss", -6, 3, -6, 3),
    ]
    assert summary.splitlines()[0] == "Level with 1 parameter; 3 epochs, best 3"
    assert summary == evaluation.summary()
