"""NNX modules that share weights, sow values or draw random numbers."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import Identity, blobs, quiet

import fitkit as fk

X, _ = blobs(40)


class Busy(nnx.Module):
    """Has a shared layer, attention with dropout, recurrence and a sown value."""

    def __init__(self, rngs):
        self.embed = self.same = nnx.Embed(5, 8, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, rngs=rngs)
        self.recur = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs))

    def __call__(self, ids):
        x = self.recur(self.embed(ids))
        self.sow(nnx.Intermediate, "x", x)
        return self.same.attend(x + self.attend(x))


@pytest.fixture(scope="module")
def busy_trainer():
    ids = np.random.default_rng(0).integers(0, 5, (64, 6))
    trainer = quiet(fk.compile(Busy(nnx.Rngs(0)), loss="cross_entropy", lr=0.03), (ids, ids))
    trainer.fit(15)
    return trainer


def test_a_module_with_all_these_features_learns(busy_trainer):
    assert busy_trainer.history["accuracy"][-1] > 0.95


def test_a_shared_layer_stays_shared(busy_trainer):
    net = busy_trainer.model.module
    assert net.embed is net.same


class Noisy(Identity):
    def __call__(self, x, rngs):
        return self.weight[...] * x + jax.random.normal(rngs.noise(), x.shape)


@pytest.fixture(scope="module")
def noisy_trainer():
    trainer = quiet(fk.compile(Noisy(), loss="mse"), (X, X), (X, X))
    trainer.fit(2)
    return trainer


def test_sampling_in_validation_leaves_training_alone(noisy_trainer):
    without_validation = quiet(fk.compile(Noisy(), loss="mse"), (X, X)).fit(2)
    assert without_validation.history.steps == noisy_trainer.history.steps


def test_sampling_repeats_in_each_evaluation(noisy_trainer):
    assert noisy_trainer.evaluate() == noisy_trainer.evaluate()
