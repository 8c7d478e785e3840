"""Layers that `trainable` leaves out."""

import numpy as np
import pytest
from flax import linen, nnx
from helpers import Identity, Net, blobs, mean_output, quiet

import fitkit as fk
from fitkit import compat

X, Y = blobs(50)


class Flagged(Net):
    def __call__(self, x, train):
        return self.head(self.norm(self.first(x), use_running_average=not train))


class Classic(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3, name="head")(linen.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("make", [Net, Flagged, Classic])
def test_a_frozen_batch_norm_behaves_in_training_as_in_evaluation(make):
    model = fk.compile(make(), loss="cross_entropy", trainable="head", lr=1e-20)
    before = model.evaluate((X, Y))["loss"]
    history = quiet(model, (X, Y), (X, Y), batch_size=10).fit(2).history
    assert history["loss"] + history["val_loss"] == pytest.approx([before] * 4, 1e-5)


class AddsTheMode(Identity):
    def __call__(self, x, train):
        return super().__call__(x) + train


class Distillation(nnx.Module):
    """Each half returns its input in evaluation mode. In training mode the student returns 0, and the teacher 2."""

    def __init__(self):
        self.student = nnx.Sequential(nnx.Dropout(1.0), Identity())
        self.teacher = nnx.Sequential(nnx.Dropout(1.0), AddsTheMode(), AddsTheMode())

    def __call__(self, x):
        return 10 * self.teacher(x) + self.student(x)


@pytest.mark.parametrize(
    ("prepare", "trainable", "loss"),
    [
        (lambda net: net.teacher.eval(), "student", 10),
        (lambda net: net.eval(), "student", 10),
        (lambda net: None, "student", 20),
        (lambda net: net.teacher.eval(), None, 20),
    ],
)
def test_only_a_frozen_part_in_evaluation_mode_stays_in_it(prepare, trainable, loss):
    net = Distillation()
    prepare(net)
    model = fk.compile(net, loss=mean_output, trainable=trainable)
    assert quiet(model, (np.ones(2), np.ones(2))).fit(1).history["loss"] == [loss]


@pytest.mark.parametrize("wrapper", compat.REPARAMETRIZATIONS)
def test_a_frozen_kernel_is_not_overwritten_by_its_normalization(wrapper):
    body = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    net = nnx.Sequential(wrapper(body, rngs=nnx.Rngs(0)), Identity())
    quiet(fk.compile(net, loss=mean_output, trainable="layers.1"), (X, Y), batch_size=50).fit(1)
    assert np.all(body.kernel[...] == 1)
