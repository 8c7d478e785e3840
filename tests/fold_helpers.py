"""A small cross-validation that the tests of folds share, so that they also share its compiled programs."""

import jax.numpy as jnp
import numpy as np
from helpers import blobs, quiet

import fitkit as fk

X, Y = blobs(48)
DATA = fk.Dataset(X, Y)


def affine(params, x):
    return x @ params["w"] + params["b"]


def linear(seed=0, inputs=4, outputs=3):
    weights = np.random.default_rng(seed).normal(0, 0.1, (inputs, outputs)).astype(np.float32)
    return fk.Functional(affine, {"w": jnp.asarray(weights), "b": jnp.asarray(np.zeros(outputs, np.float32))})


def compiled(module, loss="cross_entropy", **options):
    return fk.compile(module, loss=loss, optimizer="sgd", lr=0.1, **options)


def fitted(model, *data, epochs=2, **options):
    trainer = quiet(model, *data, batch_size=8, **options)
    trainer.fit(epochs)
    return trainer


def train_linear(train, valid, fold, **options):
    return fitted(compiled(linear(fold)), train, valid, **options)
