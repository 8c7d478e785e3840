"""Resuming within one process. A callback's exception stands in for a crash: nothing is saved after it."""

import shutil
import threading

import jax
import numpy as np
import optax
import pytest
from helpers import (
    Identity,
    Level,
    blobs,
    hook,
    level_trainer,
    logs_of,
    mean_output,
    net_trainer,
    quiet,
    weights_of,
    zeros,
)

import fitkit as fk


class Crash(Exception):
    pass


def crash_at(step):
    def crash(run):
        raise Crash

    return hook(step, on_interval=crash)


class Counter(fk.Callback):
    """Counts every event, and edits the module, so that a hook fired twice or not at all would show."""

    def on_fit_begin(self, run):
        self.counts = {"begun": 0, "train": 0, "valid": 0, "splits": 0}
        run.module.first.kernel[...] *= 0.5

    def on_epoch_begin(self, run):
        self.counts["begun"] += 1
        run.module.head.bias[...] *= 0.5

    def on_steps(self, run, steps):
        self.counts[steps.split] += len(steps)

    def on_split_end(self, run, split, scores):
        self.counts["splits"] += 1

    def get_state(self):
        return self.counts

    def set_state(self, state):
        self.counts = state


def script(directory, *extra, sets=None):
    """Three fits, with work between them. A stop ends the script."""
    counter = Counter()
    trainer = net_trainer(
        0.3, directory=directory, if_exists="resume", steps_per_call=1, callbacks=[fk.Checkpoint(5), *extra]
    )
    results = []
    for fit in (
        lambda: trainer.fit_one_cycle(2, callbacks=[counter]),
        lambda: trainer.fit_with_early_stopping(9, 2, min_delta=10, lr=0.5, callbacks=[counter]),
        lambda: trainer.fit(1, callbacks=[counter]),
    ):
        result = fit()
        if result.stop_reason == "a person":
            return None
        between = trainer.evaluate_all({"between": blobs(9, 5)})
        results.append(
            (
                result.history,
                result.stop_reason,
                result.best_epoch,
                dict(between),
                dict(vars(counter).get("counts", {})),
            )
        )
        trainer.model.module.head.kernel[...] *= 0.9
    return results, trainer.state, [array.tobytes() for array in weights_of(trainer.model.module)], logs_of(directory)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return script(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("step", [3, 14, 16, 33, 41])
def test_a_crashed_script_of_several_fits_resumes_bit_for_bit(tmp_path, unbroken, step):
    with pytest.raises(Crash):
        script(tmp_path, crash_at(step))
    assert script(tmp_path) == unbroken


@pytest.mark.parametrize("name", ["on_epoch_begin", "on_split_begin", "on_steps", "on_split_end", "on_epoch_end"])
def test_a_run_that_a_person_stopped_goes_on(tmp_path, unbroken, name):
    def stop(run, what=None, *_):
        if run.epochs and run.epoch == 3 and (name != "on_steps" or what.split == "valid"):
            run.stop("a person")

    assert script(tmp_path, hook(**{name: stop})) is None
    assert script(tmp_path) == unbroken


def test_a_finished_script_trains_nothing_more(tmp_path, unbroken):
    script(tmp_path)
    assert script(tmp_path, crash_at(1)) == unbroken


def test_an_earlier_fit_without_its_checkpoint_still_returns_its_result(tmp_path, unbroken):
    script(tmp_path)
    shutil.rmtree(max(tmp_path.glob("checkpoints/*-step-14")))
    with pytest.warns(fk.FitWarning, match="Fit number 1"):
        results, *rest = script(tmp_path)
    assert (results[0][:3], results[1:], *rest) == (unbroken[0][0][:3], unbroken[0][1:], *unbroken[1:])


@pytest.mark.parametrize("floor", [-0.5, -6.5])
def test_a_script_that_catches_a_divergence_takes_the_same_path_again(tmp_path, floor):
    def run(try_first):
        model = fk.compile(Level(), loss=lambda o, t: o + jax.numpy.where(o < floor, np.nan, 0), optimizer="sgd")
        trainer = quiet(model, zeros(4), batch_size=1, directory=tmp_path, if_exists="resume")
        if try_first:
            with pytest.raises(fk.NonFiniteLossError):
                trainer.fit(3, lr=1.0)
        model.module.weight[...] += 100
        trainer.fit(1, lr=0.5)
        return trainer.state, float(model.module.weight[...]), logs_of(tmp_path)

    assert run(True) == run(True) == run(False)


def momentum_trainer(directory, module, data, **options):
    model = fk.compile(module, loss=mean_output, optimizer=lambda lr: optax.sgd(lr, momentum=0.9), lr=0.1)
    return quiet(model, data, batch_size=1, shuffle=False, directory=directory, if_exists="resume", **options)


COUNTDOWN = ([4.0, 3, 2, 1], np.zeros(4))


def test_the_totals_of_an_unfinished_epoch_survive(tmp_path):
    momentum_trainer(tmp_path, Identity(), COUNTDOWN).fit(1, callbacks=[hook(2, on_interval=lambda run: run.stop())])
    history = momentum_trainer(tmp_path, Identity(), COUNTDOWN).fit(1).history
    assert history.steps["loss"].tolist() == [4, 3, 2, 1]
    assert history["loss"] == [2.5]


def test_the_progress_display_tells_of_a_resume(tmp_path, capfd):
    momentum_trainer(tmp_path, Identity(), COUNTDOWN).fit(1, callbacks=[hook(2, on_interval=lambda run: run.stop())])
    momentum_trainer(tmp_path, Identity(), COUNTDOWN, progress=True).fit(1)
    assert "resumed after step 2" in capfd.readouterr().out
    momentum_trainer(tmp_path, Identity(), COUNTDOWN, progress=True).fit(1)
    assert "already finished" in capfd.readouterr().out


def test_momentum_survives(tmp_path):
    momentum_trainer(tmp_path, Level(), zeros(2)).fit(1, callbacks=[hook(1, on_interval=lambda run: run.stop())])
    net = Level()
    momentum_trainer(tmp_path, net, zeros(2)).fit(1)
    assert net.weight[...] == pytest.approx(-0.29)


def test_more_epochs_extend_a_constant_lr_fit_unless_early_stopping_ended_it(tmp_path):
    def run(name, epochs, min_delta):
        trainer = net_trainer(0.3, directory=tmp_path / name, if_exists="resume")
        result = trainer.fit_with_early_stopping(epochs, 2, min_delta=min_delta)
        return result.history, result.stop_reason, [array.tobytes() for array in weights_of(trainer.model.module)]

    for name, min_delta, epochs in (("open", 0, 5), ("ended", 10, 3)):
        run(name, 3, min_delta)
        extended = run(name, 5, min_delta)
        assert extended == run(f"whole {name}", 5, min_delta)
        assert len(extended[0].epochs) == epochs


def test_callback_state_of_any_plain_kind_comes_back_as_it_was(tmp_path):
    state = {1: (np.float16(2), float("inf"), b"\xff"), "dict": [None, True, "NaN", 2**70], "empty": np.zeros((0, 2))}
    state |= {"large": np.arange(300_000.0), "key": jax.random.key(3), "half": jax.numpy.ones(2, "bfloat16")}
    restored = []
    callback = hook(get_state=lambda: state, set_state=restored.append)
    for _ in range(2):
        thread = threading.Thread(
            target=level_trainer(directory=tmp_path, if_exists="resume", callbacks=[callback]).fit, args=(1,)
        )
        thread.start()
        thread.join()
    assert repr(restored) == repr([state])


def test_callback_state_that_cannot_be_stored_is_refused_before_step_one(tmp_path):
    trainer = level_trainer(directory=tmp_path)
    with pytest.raises(TypeError, match=r"get_state\(\)\['x'\] is a set"):
        trainer.fit(1, callbacks=[hook(get_state=lambda: {"x": {1}})])
    assert trainer.state.step == 0


@pytest.mark.parametrize("final", [True, False])
def test_a_script_whose_first_fit_was_stopped_within_an_epoch_runs_again(tmp_path, final):
    def run_script():
        trainer = level_trainer(directory=tmp_path, if_exists="resume")
        first = trainer.fit(2, callbacks=[hook(2, on_interval=lambda run: run.stop("enough", final=final))])
        if not final:  # A later fit builds on it, so it is replayed and not resumed.
            trainer.fit(1)
        return first.stop_reason, first.history, trainer.state.step, float(trainer.model.module.weight[...])

    assert run_script() == run_script()


def test_an_observer_added_at_a_resume_is_refused_before_any_step_if_its_state_cannot_be_stored(tmp_path):
    class Observer(fk.Callback):
        is_observer = True

        def get_state(self):
            return object()

    level_trainer(directory=tmp_path).fit(1)
    trainer = level_trainer(directory=tmp_path, if_exists="resume")
    with pytest.raises(TypeError, match=r"Observer\.get_state"):
        trainer.fit(2, callbacks=[Observer()])
    assert trainer.state.step == 4


def test_a_callback_that_cannot_take_its_state_back_is_told(tmp_path):
    callback = hook(get_state=lambda: 1)
    level_trainer(directory=tmp_path).fit(1, callbacks=[callback])
    with pytest.warns(fk.FitWarning, match="get_state but no set_state"):
        level_trainer(directory=tmp_path, if_exists="resume").fit(1, callbacks=[callback])
