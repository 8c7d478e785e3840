"""Fine-tuning: the head first, then the whole model."""

import jax.numpy as jnp
from flax import nnx
from helpers import (
    blobs,
    quiet,
    weights_of,
)

import fitkit as fk

X, Y = blobs(50)


class Tagger(nnx.Module):
    def __init__(self):
        self.body, self.head = nnx.Linear(2, 6, rngs=nnx.Rngs(0)), nnx.Linear(6, 3, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


def test_fine_tuning_respects_what_was_frozen_or_slowed():
    net = Tagger()
    before = weights_of(net)
    model = fk.compile(net, loss="cross_entropy", trainable=["body", "head.bias"], lr_scales={"body.bias": 0})
    quiet(model, (X[:, :2], Y)).fine_tune(1, "head")
    assert [bool((old != new).any()) for old, new in zip(before, weights_of(net), strict=True)] == [0, 1, 1, 0]
