"""Runs that are stopped part-way, and the script that makes a given commit write them into `tests/stored/`.

    python tests/stored_runs.py COMMIT

Run it once on each stack, with the commit of a release. Examples are never edited or removed, and neither are the
functions below, since every later release must resume them.
"""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from helpers import ROOT, Net, hook, quiet
from stored_formats import X, Y

import fitkit as fk

NUMBERS = np.arange(20) % 3
VALID = X[:8], Y[:8]


class TwoHeads(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.kind = nnx.Linear(4, 3, rngs=rngs)
        self.size = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return {"kind": self.kind(x), "size": self.size(x)}


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(linen.Dense(8, use_bias=False)(x))
        return linen.Dense(3)(linen.Dropout(0.2, deterministic=not train)(linen.relu(x)))


class Sower(nnx.Module):
    """It has what the first release saved but could not load: float8, a sown value and random streams."""

    def __init__(self, has_streams=False):
        self.linear = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.scale = nnx.Variable(jnp.full(3, 1.5, jnp.float8_e4m3fn))
        self.shift = nnx.Variable(jnp.full(3, 0.25, jnp.float8_e5m2))
        if has_streams:
            self.rngs = nnx.Rngs(0)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "inputs", x)
        return self.linear(x) * self.scale[...].astype(float) + self.shift[...].astype(float)


def classifier(module=None, **options):
    return fk.compile(module or Net(dropout=0.2), **{"loss": "cross_entropy", "lr": 0.01, **options})


def trainer_in(directory, model, train=(X, Y), valid=VALID, **options):
    policy = fk.Checkpoint(keep_last=1, keep_best=0)
    return quiet(
        model, train, valid, batch_size=4, directory=directory, if_exists="resume", callbacks=[policy], **options
    )


def ema_and_float16(directory, callbacks):
    trainer = trainer_in(directory, classifier(ema=0.8, precision="float16", accumulate=2, grad_clip=1.0))
    trainer.fit_one_cycle(5, callbacks=callbacks)
    return trainer


def rollback_and_plateau(directory, callbacks):
    """The loss is NaN below a floor. Both callbacks act before the stop and after it."""

    def loss(outputs, targets):
        return outputs + jnp.where(outputs < -3.2, jnp.nan, 0)

    module = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model = fk.compile(module, loss=loss, optimizer=lambda lr: optax.sgd(lr, momentum=0.1), lr=1.0)
    trainer = trainer_in(directory, model, (np.ones((8, 1)), np.zeros((8, 1))), (np.zeros((2, 1)), np.zeros((2, 1))))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Going on from")
        trainer.fit(9, callbacks=[fk.Rollback(0.5, 9), fk.ReduceLROnPlateau(0.8, 2, cooldown=1), *callbacks])
    return trainer


def stream(directory, callbacks):
    batches = [(X[start : start + 4], NUMBERS[start : start + 4]) for start in range(0, 20, 4)]
    trainer = trainer_in(directory, classifier(), fk.Stream(batches, steps_per_epoch=3), fk.Stream(lambda: batches[:2]))
    trainer.fit(5, callbacks=callbacks)
    return trainer


def stream_by_epoch(directory, callbacks, scale=1):
    def batches(epoch):
        for rows in np.split(np.roll(np.arange(14), epoch), 7):
            yield X[rows], scale * X[rows, :3]

    trainer = trainer_in(directory, classifier(loss="mse"), fk.Stream(batches), None)
    trainer.fit(2, callbacks=callbacks)
    return trainer


def linen_model(directory, callbacks):
    trainer = trainer_in(directory, classifier(LinenNet()))
    trainer.fit_with_early_stopping(3, callbacks=callbacks)
    return trainer


def two_outputs(directory, callbacks):
    losses = {"kind": fk.losses.CrossEntropy(label_smoothing=0.1), "size": fk.losses.Huber(0.5)}
    model = classifier(TwoHeads(), loss=losses, loss_weights={"size": 0.5}, metrics={"kind": "f1", "size": "r2"})
    data = X, {"kind": Y, "size": X[:, :1]}
    trainer = trainer_in(directory, model, data, data, track_grad_norm=True)
    trainer.fit(3, lr=fk.schedules.flat_cosine(0.02), callbacks=callbacks)
    return trainer


def fine_tune(directory, callbacks, module=None):
    trainer = trainer_in(directory, classifier(module, augment=[fk.augment.noise(0.05), fk.augment.mixup()]))
    trainer.fine_tune(2, "head", callbacks=callbacks)
    return trainer


def plain(directory, callbacks, module=None):
    trainer = trainer_in(directory, classifier(module), steps_per_call=1, valid=(X, Y))
    trainer.fit(3, callbacks=callbacks)
    return trainer


def validation_within_an_epoch(directory, callbacks):
    trainer = trainer_in(directory, classifier(), validate_every_steps=7, validate_every=2)
    trainer.fit(3, callbacks=callbacks)
    return trainer


def stop_at_step_7():
    return hook(7, on_interval=lambda run: run.stop())


def stop_in_the_second_validation():
    return hook(on_steps=lambda run, steps: steps.split == "valid" and run.epoch == 2 and run.stop())


def stop_before_validating():
    return hook(on_split_begin=lambda run, split: split == "valid" and run.stop())


# By folder: the script, and what stops it.
RUNS = {
    "ema and float16": (ema_and_float16, stop_at_step_7),
    "rollback and plateau": (rollback_and_plateau, stop_at_step_7),
    "stream": (stream, stop_at_step_7),
    "stream by epoch": (stream_by_epoch, lambda: hook(on_epoch_end=lambda run, scores: run.stop())),
    "linen": (linen_model, stop_at_step_7),
    "two outputs": (two_outputs, stop_at_step_7),
    "fine_tune": (fine_tune, stop_at_step_7),
    "stop in validation": (plain, stop_in_the_second_validation),
    "stop in validation within an epoch": (validation_within_an_epoch, stop_before_validating),
    "hidden=[64, 32]": (plain, stop_at_step_7),
}


def outcome_of(trainer):
    """What a finished run has reached, as JSON."""
    history = trainer.history
    validations = {
        f"{key} at {step}": [score] for step, own in history.validations.items() for key, score in own.items()
    }
    steps = {f"step {name}": values.tolist() for name, values in history.steps.items()}
    weights = jax.tree.leaves(nnx.state(trainer.model.module, nnx.Not(nnx.RngState)))
    return {**history, **validations, **steps, "weights": np.concatenate([*map(np.ravel, weights)]).tolist()}


def build_linear(features, outputs, rngs):
    return nnx.Linear(features, outputs, rngs=rngs)


def write_files(folder):
    """Write saved models, an export, predictions and pickled estimators, and return the outputs that they hold."""
    from stored_runs import build_linear  # By the name under which a test will unpickle it.

    from fitkit.sklearn import Classifier, Regressor

    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        with_linen = linen_model(Path(scratch, "a"), []).model
        two = two_outputs(Path(scratch, "b"), [])
    with_linen.save(folder / "linen.safetensors")
    two.model.export(folder / "two outputs.jax", X)
    two.get_preds().save(folder / "two outputs.npz")
    sower = classifier(Sower(has_streams=True))
    sower.module.linear.bias[...] += 1
    sower.module(X[:2])
    sower.save(folder / "sower.safetensors")
    weighted = fk.losses.CrossEntropy(class_weight={"ant": 2.0})
    estimators = (
        Classifier(build_linear, epochs=3, loss=weighted).fit(X, Y),
        Regressor(build_linear, epochs=3, loss=fk.losses.Huber(0.5)).fit(X, X[:, 0]),
    )
    (folder / "estimators.pickle").write_bytes(pickle.dumps(estimators))
    outputs = {"linen": with_linen.predict(X), "sower": sower.predict(X), **two.model.predict(X)}
    outputs |= {"classifier": estimators[0].predict_proba(X), "regressor": estimators[1].predict(X)}
    outputs["estimator's losses"] = np.array(estimators[0].history_["loss"])
    return {name: array.tolist() for name, array in outputs.items()}


def write_examples(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the export.
    warnings.filterwarnings("ignore", "The BatchNorm")
    folder.mkdir()
    expected = {"files": write_files(folder / "files")}
    for name, (script, stop) in RUNS.items():
        stopped_at = script(folder / name, [stop()]).state.step
        with tempfile.TemporaryDirectory() as scratch:
            expected[name] = outcome_of(script(scratch, []))
        assert 0 < stopped_at < len(expected[name]["step loss"]), name
    (folder / "expected.json").write_text(json.dumps(expected))


def run_with_commit(commit):
    """Run this script again, with that commit's package in place of the checkout's."""
    archive = subprocess.run(["git", "archive", commit, "fitkit"], cwd=ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(source, filter="data")
        subprocess.run([sys.executable, __file__, commit, source], env={**os.environ, "PYTHONPATH": source}, check=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_with_commit(sys.argv[1])
    else:
        assert Path(fk.__file__).is_relative_to(sys.argv[2])
        write_examples(ROOT / "tests" / "stored" / f"{sys.argv[1]}-jax-{jax.__version__}")
