"""Resuming within one process. A callback's exception stands in for a crash: nothing is saved after it."""

import json
import shutil
import threading

import jax
import numpy as np
import optax
import pytest
from helpers import (
    Identity,
    Level,
    Net,
    blobs,
    hook,
    level_trainer,
    logs_of,
    mean_output,
    net_trainer,
    quiet,
    same_bits,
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


def test_lost_files_are_never_passed_over_in_silence(tmp_path):
    def trainer():
        return level_trainer(directory=tmp_path, if_exists="resume", callbacks=[fk.Checkpoint(every_epochs=1)])

    whole = trainer().fit(2).history
    (tmp_path / "run.json").write_text((tmp_path / "run.json").read_text()[:60])
    (tmp_path / "events.jsonl").unlink()
    with pytest.warns(fk.FitWarning, match="gap"):
        assert trainer().fit(2).history == whole
    max(tmp_path.glob("checkpoints/*/manifest.json")).write_text("")
    with pytest.warns(fk.FitWarning, match="may have been the best"):
        trainer().model.load(tmp_path, which="best")
    level_trainer(directory=tmp_path / "other").fit(1)
    shutil.rmtree(tmp_path / "other" / "checkpoints")
    with pytest.raises(fk.CheckpointError, match="checkpoints are gone"):
        level_trainer(directory=tmp_path / "other", if_exists="resume").fit(1)


def test_a_changed_large_constant_is_a_difference(tmp_path):
    def attempt(scale):
        table = jax.numpy.full(70_000, scale)
        model = fk.compile(Level(), loss=lambda o, t: o * table[t.astype(int)])
        quiet(model, zeros(2), directory=tmp_path, if_exists="resume").fit(1)

    attempt(1.0)
    attempt(1.0)
    with pytest.raises(fk.CheckpointError, match="constant"):
        attempt(5.0)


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


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_any_other_change_is_listed_without_touching_the_run(tmp_path):
    def attempt(net=None, data=None, momentum=0.9, epochs=2, max_lr=0.01, **options):
        model = fk.compile(net or Net(0.1), loss="cross_entropy", optimizer=lambda lr: optax.sgd(lr, momentum))
        trainer = quiet(
            model, data or blobs(16), directory=tmp_path, if_exists="resume", **{"batch_size": 8, **options}
        )
        trainer.fit_one_cycle(epochs, max_lr)

    attempt()
    before, (x, y), net = files_of(tmp_path), blobs(16), Net(0.1, seed=3)
    x[15, 3] += 1
    weights = weights_of(net)
    for changes, parts in [
        ({"net": net, "batch_size": 4, "seed": 1}, ["batch_size: was 8, is now 4", "seed: was 0, is now 1"]),
        ({"net": Net(0.1, width=9)}, ["head.kernel: was float32 (8, 3), is now float32 (9, 3)"]),
        ({"net": Net(0.2)}, ["a layer's setting"]),
        ({"data": (x, y)}, ["train data x"]),
        ({"momentum": 0.8}, ["optimizer"]),
        ({"epochs": 3, "max_lr": 0.1}, ["epochs: was 2, is now 3", "rates"]),
        ({"callbacks": [fk.EarlyStopping(monitor="loss")]}, ["callback EarlyStopping"]),
    ]:
        with pytest.raises(fk.CheckpointError) as caught:
            attempt(**changes)
        assert all(part in str(caught.value) for part in parts), caught.value
    assert files_of(tmp_path) == before
    assert same_bits(weights_of(net), weights)


def flip_a_bit(path, generator):
    data = bytearray(path.read_bytes())
    data[generator.integers(len(data))] ^= 1 << int(generator.integers(8))
    path.write_bytes(data)


def cut_short(path, generator):
    path.write_bytes(path.read_bytes()[: generator.integers(path.stat().st_size)])


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, lambda path, _: path.unlink()])
def test_damage_to_any_file_falls_back_to_the_checkpoint_before(tmp_path, damage):
    def trainer():
        return level_trainer(directory=tmp_path, if_exists="resume", callbacks=[fk.Checkpoint(every_epochs=1)])

    whole, generator = trainer().fit(3).history, np.random.default_rng(0)
    model = level_trainer().model
    for path, content in files_of(max((tmp_path / "checkpoints").iterdir())).items():
        damage(path, generator)
        with pytest.warns(fk.FitWarning, match="damaged"):
            model.load(tmp_path)
        assert model.module.weight[...] == -8
        path.write_bytes(content)
    damage(path, generator)
    with pytest.warns(fk.FitWarning, match="Using 000002-step-8"):
        assert trainer().fit(3).history == whole == fk.History.load(tmp_path)
    for path in tmp_path.glob("checkpoints/*/state.json"):
        damage(path, generator)
    before = files_of(tmp_path)
    with pytest.raises(fk.CheckpointError, match="Every checkpoint"):
        trainer().fit(3)
    assert files_of(tmp_path) == before


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    level_trainer(directory=tmp_path).fit(2)
    manifest = max(tmp_path.glob("checkpoints/*/manifest.json"))
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 9}))
    with pytest.raises(fk.CheckpointError, match="Upgrade fitkit"):
        level_trainer(directory=tmp_path, if_exists="resume").fit(2)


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
    trainer = level_trainer(directory=tmp_path / "other")
    with pytest.raises(TypeError, match=r"get_state\(\)\['x'\] is a set"):
        trainer.fit(1, callbacks=[hook(get_state=lambda: {"x": {1}})])
    assert trainer.state.step == 0


def test_a_time_limit_holds_when_the_head_fits_checkpoint_is_gone(tmp_path):
    def run():
        trainer = net_trainer(directory=tmp_path, if_exists="resume")
        return trainer.fine_tune(2, "head", callbacks=[fk.TimeLimit(600), hook(10, on_interval=lambda run: run.stop())])

    run()
    shutil.rmtree(next((tmp_path / "checkpoints").glob("*-step-7")))
    with pytest.warns(fk.FitWarning, match="missing or damaged"):
        assert run().history.epochs == [1, 2]
