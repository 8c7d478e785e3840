"""Layers that `trainable` leaves out."""

import pytest
from flax import linen
from helpers import Net, blobs, quiet

import fitkit as fk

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
