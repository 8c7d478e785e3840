import pytest
from flax import linen, nnx
from helpers import blobs, warnings_before_step_1

import fitkit as fk

X, _ = blobs(8)


class Inner(nnx.Module):
    def __init__(self, layer, flag):
        self.layer = layer
        self.flag = flag

    def __call__(self, x, train=False):
        return self.layer(x, **{self.flag: not train})


class Outer(nnx.Module):
    def __init__(self, inner, hands_on):
        self.first = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.inner = inner
        self.hands_on = hands_on

    def __call__(self, x, train=False):
        return self.inner(self.first(x), train) if self.hands_on else self.inner(self.first(x))


class AlwaysOff(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=True)(linen.BatchNorm(use_running_average=True)(x))


def told(module, **options):
    return warnings_before_step_1(fk.compile(module, loss="mse", **options), (X, X))


@pytest.mark.parametrize(
    ("inner", "finding"),
    [
        (lambda: Inner(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "deterministic"), "Dropout is off in training"),
        (lambda: Inner(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "use_running_average"), "Training does not update"),
    ],
)
def test_a_layer_that_the_training_mode_does_not_reach_is_told(inner, finding):
    (message,) = told(Outer(inner(), hands_on=False))
    assert message.startswith(finding) and "'inner.layer'" in message
    assert told(Outer(inner(), hands_on=True)) == []


def test_linen_layers_that_are_always_off_are_told_but_not_trained_statistics():
    assert len(told(AlwaysOff())) == 2
    trained = {"params": {"BatchNorm_0": {"scale": X[0], "bias": X[0]}}}
    trained["batch_stats"] = {"BatchNorm_0": {"mean": X[0], "var": X[0] ** 2}}
    (message,) = told(AlwaysOff(), variables=trained)
    assert message.startswith("Dropout is off")


def test_a_bridged_linen_batch_norm_that_never_trains_is_told():
    (message,) = told(nnx.bridge.ToNNX(AlwaysOff(), rngs=nnx.Rngs(0)).lazy_init(X))
    assert message.startswith("Training does not update")
