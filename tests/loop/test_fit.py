import functools
import os
import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Level, hook, level_trainer, quiet, zeros

import fitkit as fk


def agree(trainer):
    return -trainer.model.module.weight[...] == trainer.state.step == len(trainer.history.steps["loss"])


@pytest.mark.parametrize("steps_per_call", [1, 3, None])
def test_a_non_finite_loss_names_its_step_and_keeps_the_weights_before_it(steps_per_call):
    model = fk.compile(Level(), loss=lambda o, t: o + jnp.where(o < -6.5, jnp.nan, 0), optimizer="sgd", lr=1.0)
    trainer = quiet(model, zeros(5), batch_size=1, steps_per_call=steps_per_call)
    with pytest.raises(fk.NonFiniteLossError, match="step 8") as caught:
        trainer.fit(3)
    assert (caught.value.step, trainer.state.step, trainer.state.epoch) == (8, 7, 1)
    assert agree(trainer)


@pytest.mark.parametrize(("rows", "kept"), [(5, 5), (7, 0)])
def test_an_update_that_ruins_the_weights_is_undone(rows, kept):
    def loss(outputs, targets):  # Finite at -6, where its gradient is not.
        return outputs + 0 * jnp.sqrt(abs(outputs + 6))

    trainer = quiet(fk.compile(Level(), loss=loss, optimizer="sgd", lr=1.0), zeros(rows), batch_size=1)
    with pytest.raises(fk.NonFiniteLossError, match=f"back at step {kept}"):
        trainer.fit(3)
    assert trainer.state.step == kept
    assert agree(trainer)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_at_any_moment_leaves_a_consistent_model(presses, request, tmp_path):
    trainer = level_trainer(rows=500, valid=zeros(100))
    trainer.fit(1)
    handler = signal.default_int_handler  # A job in the background starts with the signal ignored.
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))

    def press():
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)

    for delay in np.random.default_rng(0).uniform(0, 0.05, 10):
        timer = threading.Timer(delay, press)
        with pytest.raises(KeyboardInterrupt):
            try:
                trainer.fit(10**6, callbacks=[hook(on_fit_begin=lambda run, timer=timer: timer.start())])
            finally:
                timer.join()
        assert agree(trainer)
        assert signal.getsignal(signal.SIGINT) is handler
    trainer.model.save(tmp_path)
    trainer.model.load(tmp_path)
    assert trainer.model.predict([0.0])[0] == -trainer.state.step
    assert trainer.fit(1).stop_reason is None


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


def test_each_step_is_reported_once_in_order_and_intervals_are_exact():
    blocks, fives, sevens = [], [], []
    callbacks = [
        hook(5, on_steps=lambda run, steps: blocks.append(steps), on_interval=lambda run: fives.append(run.step)),
        hook(7, on_interval=lambda run: sevens.append(float(run.module.weight[...]))),
    ]
    level_trainer(rows=8, steps_per_call=3).fit(2, callbacks=callbacks)
    assert [(b.first + i, b.loss[i]) for b in blocks for i in range(len(b))] == [(n + 1, -n) for n in range(16)]
    assert (fives, sevens, blocks[0].scores["loss"]) == ([5, 10, 15], [-7, -14], -1)


def test_a_stop_returns_with_its_reason():
    trainer = level_trainer()
    result = trainer.fit(5, callbacks=[hook(6, on_interval=lambda run: run.stop("enough"))])
    assert (result.stop_reason, trainer.state.step, result.history.epochs) == ("enough", 6, [1])
    assert trainer.fit(1).stop_reason is None


@pytest.mark.parametrize("name", ["on_epoch_begin", "on_steps", "on_split_end", "on_epoch_end", "on_fit_end"])
def test_a_callbacks_exception_passes_through_with_a_note(name):
    ended = []
    trainer = level_trainer(rows=20, steps_per_call=2)
    callbacks = [hook(**{name: lambda *_: {}["key"]}), hook(on_fit_end=lambda run, result: ended.append(result))]
    with pytest.raises(KeyError, match=f"Hook.{name}"):
        trainer.fit(2, callbacks=callbacks)
    assert len(ended) == 1
    assert agree(trainer)
    trainer.fit(1)
    assert agree(trainer)


def test_a_fit_runs_outside_the_main_thread():
    trainer = level_trainer()
    thread = threading.Thread(target=trainer.fit, args=(2,))
    thread.start()
    thread.join()
    assert trainer.state.step == 8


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
