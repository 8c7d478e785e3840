"""Recomputing the statistics of BatchNorm layers."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from helpers import Net, blobs, quiet

import fitkit as fk

X, Y = blobs(50)


class Classic(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3, name="head")(linen.BatchNorm(use_running_average=not train)(x))


each_library = pytest.mark.parametrize("make", [lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)), Classic])


@each_library
def test_a_fit_too_short_for_the_momentum_warns(make):
    with pytest.warns(fk.FitWarning, match=r"momentum 0\.99.* 200 batches.*13%.*RecalibrateBatchNorm"):
        quiet(fk.compile(make(), loss="cross_entropy"), (X, Y), batch_size=25).fit(100)


@each_library
def test_recalibrating_gives_the_datas_statistics(make):
    model = fk.compile(make(), loss="cross_entropy")
    quiet(model, (X + 5, Y), batch_size=8).fit(1, callbacks=[fk.RecalibrateBatchNorm()])
    np.testing.assert_allclose(jax.tree.leaves(nnx.state(model.module, nnx.BatchStat)), [X.mean(0) + 5, X.var(0)], 1e-4)


def test_the_restored_best_epoch_is_recalibrated_too():
    model, x = fk.compile(Net(), loss="cross_entropy", lr=0.03), X + 5
    callbacks = [fk.RecalibrateBatchNorm(), fk.EarlyStopping(9, monitor="loss", mode="max")]
    assert quiet(model, (x, Y), batch_size=10).fit(3, callbacks=callbacks).best_epoch < 3
    np.testing.assert_allclose(model.module.norm.mean[...], model.module.first(x).mean(0), 1e-4)


def test_a_model_without_batch_norm_warns_once_though_the_best_epoch_is_restored():
    model = fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy")
    with pytest.warns(fk.FitWarning, match="finds no BatchNorm layer") as caught:
        quiet(model, (X, Y)).fit(1, callbacks=[fk.RecalibrateBatchNorm(), fk.EarlyStopping(monitor="loss")])
    assert len(caught) == 1
