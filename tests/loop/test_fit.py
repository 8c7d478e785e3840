"""However a fit ends, the module, the step count and the history agree."""

import gc
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Level, hook, level_trainer, quiet, zeros

import fitkit as fk


def agree(trainer):
    return -trainer.model.module.weight[...] == trainer.state.step == len(trainer.history.steps["loss"])


def diverging_trainer(steps_per_call):
    """Its loss is NaN at step 8."""
    model = fk.compile(Level(), loss=lambda o, t: o + jnp.where(o < -6.5, jnp.nan, 0), optimizer="sgd", lr=1.0)
    return quiet(model, zeros(5), batch_size=1, steps_per_call=steps_per_call)


@pytest.fixture(scope="module", params=[1, 3, None])
def diverged(request):
    trainer = diverging_trainer(steps_per_call=request.param)
    with pytest.raises(fk.NonFiniteLossError) as caught:
        trainer.fit(3)
    return trainer, caught.value


def test_a_non_finite_loss_names_its_step(diverged):
    _, error = diverged
    assert error.step == 8
    assert "step 8" in str(error)


def test_a_non_finite_loss_keeps_the_weights_from_before_it(diverged):
    trainer, _ = diverged
    assert (trainer.state.step, trainer.state.epoch) == (7, 1)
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
def test_ctrl_c_at_any_moment_leaves_a_consistent_model(presses, tmp_path):
    trainer = level_trainer(rows=500, valid=zeros(100))
    trainer.fit(1)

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
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    trainer.model.save(tmp_path)
    trainer.model.load(tmp_path)
    assert trainer.model.predict([0.0])[0] == -trainer.state.step
    assert trainer.fit(1).stop_reason is None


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


@pytest.mark.parametrize("has_a_directory", [False, True])
def test_the_data_leaves_the_device_when_the_fit_returns(has_a_directory, tmp_path, request):
    trainer = level_trainer(rows=6400, batch_size=3200, directory=tmp_path if has_a_directory else None)
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    counts = []

    def count_large_arrays(*_):
        counts.append(sum(array.size >= 6400 for array in jax.live_arrays()))

    count_large_arrays()
    trainer.fit(1, callbacks=[hook(on_epoch_end=count_large_arrays)])
    count_large_arrays()
    assert counts[0] == counts[2] < counts[1]
