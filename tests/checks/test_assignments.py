"""Assignments that a call makes and then loses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import Identity, blobs, mean_output, quiet

import fitkit as fk
from fitkit import compat
from fitkit.feeds.choose import BatchSpec, source_of
from fitkit.model import parts_of
from fitkit.runtime.preflight import BoundSplit

X, Y = blobs(4)


def check(module, train=False, **options):
    """Make the checks that come before a fit or an evaluation, which compile nothing."""
    parts = parts_of(fk.compile(module, loss=mean_output, **options))
    source = source_of(parts.encoder, parts.devices, "train", fk.Dataset(X, Y), BatchSpec(4))
    BoundSplit(parts, source).preflight(train=train)


class Stateful(nnx.Module):
    def __init__(self, update, shape=(4, 4), holder=nnx.Variable, read=jnp.add):
        self.scale = nnx.Param(np.ones((), np.float32))
        self.state = holder(np.zeros(shape, np.float32))
        self.update = update
        self.read = read

    def __call__(self, x):
        old = self.state.get_value()
        self.state.set_value(self.update(old, x))
        return self.scale[...] * self.read(x, old)


class StatefulInLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        state = self.variable("memory", "last", jnp.zeros, 4)
        outputs = x + state.value
        state.value = x[-1]
        return outputs


RECURRENT = {
    "for each row": lambda: Stateful(lambda h, x: jnp.tanh(h @ np.eye(4) + x)),
    "along the rows": lambda: Stateful(lambda h, x: jax.lax.scan(lambda h, row: (h + row, None), h, x)[0], (4,)),
    "of whole batches": lambda: Stateful(lambda h, x: h + x.mean(), (), read=lambda x, h: jnp.full(len(x), h)),
    "a total that is added": lambda: Stateful(lambda h, x: h + x.sum(), ()),
    "a total that scales": lambda: Stateful(lambda h, x: h + x.sum(), (), read=jnp.multiply),
    "a position that is added": lambda: Stateful(lambda position, x: position + 1, ()),
    "in Linen": StatefulInLinen,
}
NOT_RECURRENT = {
    "running mean": lambda: Stateful(lambda mean, x: 0.9 * mean + 0.1 * x.mean(0), (4,)),
    "running maximum": lambda: Stateful(lambda top, x: jnp.maximum(top, abs(x).max()), ()),
    "running median": lambda: Stateful(lambda middle, x: 0.9 * middle + 0.1 * jnp.median(x, 0), (4,)),
    "running covariance": lambda: Stateful(lambda total, x: total + x.T @ x, read=jnp.matmul),
    "counter": lambda: Stateful(lambda count, x: count + 1, (), read=lambda x, count: x * jnp.minimum(count / 9, 1)),
    "never read": lambda: Stateful(lambda last, x: x, read=lambda x, last: x),
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_state_is_told_of_before_an_evaluation(kind):
    with pytest.warns(fk.FitWarning, match=r"recurrent state in '(state|memory\.last)'.*state_in_evaluation"):
        check(RECURRENT[kind]())


@pytest.mark.parametrize("kind", NOT_RECURRENT)
def test_statistics_and_counters_are_not_recurrent_state(kind):
    check(NOT_RECURRENT[kind]())


def test_recurrent_state_is_told_of_before_a_prediction():
    with pytest.warns(fk.FitWarning, match="recurrent state"):
        fk.compile(RECURRENT["for each row"](), loss="mse").predict(X)


def test_recurrent_state_is_right_in_training():
    check(RECURRENT["for each row"](), train=True)


class Lazy(Identity):
    def __call__(self, x):
        if not hasattr(self, "shift"):
            self.shift = nnx.Param(jnp.zeros(x.shape[1:]))
        return super().__call__(x) + self.shift[...]


def test_a_parameter_that_a_call_makes_is_told_of():
    with pytest.warns(fk.FitWarning, match="makes the parameters 'shift' when it is called"):
        check(Lazy(), train=True)


def with_assigned_param():
    return Stateful(lambda weight, x: weight + 1, (), nnx.Param)


def test_an_assignment_to_a_trained_parameter_is_told_of():
    with pytest.warns(fk.FitWarning, match=r"assigns to the parameters 'state' when.*untrained_weights"):
        check(with_assigned_param(), train=True)


def test_an_assignment_to_a_frozen_parameter_is_kept():
    net = with_assigned_param()
    quiet(fk.compile(net, loss=mean_output, trainable="scale"), (X, Y)).fit(3)
    assert net.state[...] == 3


@pytest.mark.parametrize("wrapper", compat.REPARAMETRIZATIONS)
def test_flaxs_own_layers_may_overwrite_a_kernel(wrapper):
    check(wrapper(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)), train=True)


TRANSFORMS = {
    "remat": lambda layer, x: nnx.remat(lambda layer, x: layer(x))(layer, x),
    "jit": lambda layer, x: nnx.jit(lambda layer, x: layer(x))(layer, x),
    "scan": lambda layer, x: nnx.scan(lambda layer, x: (layer, layer(x)))(layer, x[None])[1][0],
    "cond": lambda layer, x: nnx.cond(x.sum() > 0, lambda layer: layer(x), lambda layer: -layer(x), layer),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
class TestInsideATransform:
    def test_a_parameter_that_only_passes_through_is_not_assigned(self, transform):
        net = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        check(net, train=True, forward=lambda net, x, train: TRANSFORMS[transform](net, x))

    def test_an_assignment_is_found(self, transform):
        with pytest.warns(fk.FitWarning, match="assigns to the parameters 'state' when"):
            check(with_assigned_param(), train=True, forward=lambda net, x, train: TRANSFORMS[transform](net, x))
