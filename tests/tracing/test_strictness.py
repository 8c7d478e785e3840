"""Fitting, evaluating and predicting in JAX's debugging modes."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, blobs, quiet, zeros

import fitkit as fk

slow = pytest.mark.slow


@contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.transfer_guard("disallow"):
        yield


@contextmanager
def stepping():
    with jax.debug_nans(True), jax.disable_jit():
        yield


def classifier():
    options = {"ema": 0.5, "grad_clip": 1, "accumulate": 2, "metrics": ["accuracy", "f1"]}
    return fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy", **options), blobs(8)


def regressor():
    model = fk.compile(Level(), loss="mse", optimizer=optax.sgd(0.1), metrics=["mape"])
    return model, (np.zeros(8), np.ones(8))


def convolution():
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(1, 2, (2, 2), rngs=rngs), lambda x: x.reshape(len(x), -1), nnx.Linear(8, 3, rngs=rngs)
    options = {"augment": [fk.augment.flip(), fk.augment.mixup()], "precision": "float16", "lr_scales": {"bias": 0.5}}
    model = fk.compile(nnx.Sequential(*layers), loss="cross_entropy", optimizer=optax.adam, **options)
    x, y = blobs(8)
    return model, (x.reshape(8, 2, 2, 1) / 10, y)


def results_in(mode, build):
    model, data = build()
    with mode():
        lr = model.config.lr and optax.cosine_decay_schedule(0.01, 4)
        history = quiet(model, data, data, batch_size=4, track_grad_norm=True).fit(2, lr=lr).history
        losses = model.get_preds(data, batch_size=4).losses
        return [*history["loss"], *model.evaluate(data, batch_size=4).values(), *losses, model.predict(data[0]).sum()]


@pytest.mark.parametrize(
    ("mode", "build"),
    [
        (strict, classifier),
        pytest.param(stepping, regressor, marks=slow),
        pytest.param(lambda: jax.debug_nans(True), classifier, marks=slow),
        pytest.param(stepping, classifier, marks=slow),
        pytest.param(strict, convolution, marks=slow),
    ],
)
def test_a_healthy_model_gives_the_same_results(mode, build):
    assert results_in(mode, build) == pytest.approx(results_in(lambda: jax.debug_nans(False), build), rel=1e-4)


class Mixing(Level):
    def __call__(self, x):
        return super().__call__(x) + jnp.arange(len(x))


@pytest.mark.parametrize(("net", "loss"), [(Mixing, "mse"), (Level, lambda outputs, _: outputs + jnp.int32(1))])
def test_the_users_own_code_is_still_checked(net, loss):
    trainer = quiet(fk.compile(net(), loss=loss), zeros(2))
    with strict(), pytest.raises(ValueError, match="strict"):
        trainer.fit(1)


class Root(Level):
    def __call__(self, x):
        return jnp.sqrt(super().__call__(x))


def test_a_compiled_step_reports_a_nan_as_usual():
    trainer = quiet(fk.compile(Root(-1.0), loss="mse"), zeros(2))
    with jax.debug_nans(True), pytest.raises(fk.NonFiniteLossError, match=r"step 1.*module's own code"):
        trainer.fit(1)


def test_a_nan_in_a_prediction_is_a_floating_point_error():
    model = fk.compile(Root(-1.0), loss="mse")
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="disable_jit"):
        model.predict(np.zeros(2))


def test_without_jit_a_healthy_step_makes_no_nan():
    trainer = quiet(fk.compile(Root(1.0), loss="mse", optimizer=optax.sgd(0.5)), zeros(2))
    with stepping():
        assert trainer.fit(2).history["loss"] == pytest.approx([1, 0.5])


def test_without_jit_a_nan_stops_at_its_operation():
    trainer = quiet(fk.compile(Root(1.0), loss="mse", optimizer="sgd", lr=2), zeros(2))
    with stepping(), pytest.raises(FloatingPointError, match="sqrt"):
        trainer.fit(2)
    assert (trainer.state.step, trainer.model.module.weight[...]) == (1, -1)
