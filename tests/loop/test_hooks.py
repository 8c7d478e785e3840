"""When a fit calls its callbacks' hooks, and what happens when one raises."""

import time

import numpy as np
import pytest
from helpers import Identity, hook, level_trainer, quiet, zeros

import fitkit as fk


def test_hooks_fire_in_order():
    events = []
    names = ["fit_begin", "epoch_begin", "split_begin", "interval", "split_end", "epoch_end", "fit_end"]
    hooks = {f"on_{name}": lambda run, *_, name=name: events.append((name, run.epoch, run.step)) for name in names}
    level_trainer(valid=zeros(2), callbacks=[hook(3, **hooks)]).fit(1)
    assert events == [
        ("fit_begin", 0, 0),
        ("epoch_begin", 1, 0),
        ("split_begin", 1, 0),
        ("interval", 1, 3),
        ("split_end", 1, 4),
        ("split_begin", 1, 4),
        ("split_end", 1, 4),
        ("epoch_end", 1, 4),
        ("fit_end", 1, 4),
    ]


def test_each_step_is_reported_once_in_order():
    blocks = []
    callbacks = [
        hook(5, on_steps=lambda run, steps: blocks.append(steps), on_interval=lambda run: None),
        hook(7, on_interval=lambda run: None),
    ]
    level_trainer(rows=8, steps_per_call=3).fit(2, callbacks=callbacks)
    reported = [(block.first + index, block.loss[index]) for block in blocks for index in range(len(block))]
    assert reported == [(number + 1, -number) for number in range(16)]
    assert blocks[0].scores["loss"] == -1


def test_intervals_fall_on_exact_steps():
    steps = []
    weights = []
    callbacks = [
        hook(5, on_interval=lambda run: steps.append(run.step)),
        hook(7, on_interval=lambda run: weights.append(float(run.module.weight[...]))),
    ]
    level_trainer(rows=8, steps_per_call=3).fit(2, callbacks=callbacks)
    assert steps == [5, 10, 15]
    assert weights == [-7, -14]


def test_a_callback_edits_weights_at_exact_steps():
    seen = []

    def halve(run):
        seen.append((run.step, float(run.module.weight[...])))
        run.module.weight[...] /= 2

    net = Identity(8.0)
    quiet(fk.compile(net, loss="mse"), (np.ones(3), np.ones(3)), batch_size=1).fit(
        1, callbacks=[hook(1, on_interval=halve)]
    )
    assert (seen, net.weight[...]) == ([(1, 8), (2, 4), (3, 2)], 1)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (hook(on_batch_end=lambda *_: None), "on_steps"),
        (hook(on_train_begin=lambda *_: None), "Use on_fit_begin"),
        (hook(on_epoch_end=lambda run: None), r"\(self, run, scores\)"),
        (hook(on_interval=lambda run: None), "every_steps"),
        (hook(0), "every_steps"),
        (fk.EarlyStopping, "instance"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(callback, message):
    trainer = level_trainer()
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(1, callbacks=[callback])
    assert trainer.state.step == 0


def test_an_interval_that_is_changed_in_on_steps_holds_within_the_same_epoch():
    steps_seen = []

    def shorten(run, steps):
        callback.every_steps = 3

    callback = hook(1000, on_steps=shorten, on_interval=lambda run: steps_seen.append(run.step))
    level_trainer(rows=7, steps_per_call=1).fit(1, callbacks=[callback])
    assert steps_seen == [3, 6]


def test_an_interval_at_a_streams_last_step_asks_the_schedule_for_no_further_step():
    learning_rates = np.array([4.0, 3.0, 2.0, 1.0])
    trainer = quiet(level_trainer().model, fk.Stream([zeros(1)] * 4))
    wait_for_the_streams_end = hook(4, on_interval=lambda run: time.sleep(0.1))
    result = trainer.fit(1, lr=lambda step: learning_rates[np.asarray(step)], callbacks=[wait_for_the_streams_end])
    assert result.history.steps["lr"].tolist() == [4, 3, 2, 1]
