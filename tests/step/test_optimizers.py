import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, Net, blobs, mean_output, quiet, weights_of, zeros

import fitkit as fk


class Parts(nnx.Module):
    def __init__(self):
        self.kernel, self.bias, self.scale = (nnx.Param(jnp.ones(shape)) for shape in ((1, 1), (1,), ()))

    def __call__(self, x):
        return x + 0 * (self.kernel[0, 0] + self.bias[0] + self.scale[...])


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "lion", "rmsprop"])
def test_decoupled_decay_shrinks_only_matrices(name):
    net = Parts()
    quiet(fk.compile(net, loss="mse", optimizer=name, lr=0.1, weight_decay=0.1), zeros(2)).fit(1)
    assert (net.kernel[0, 0], net.bias[0], net.scale[...]) == pytest.approx((0.99, 1, 1))


@pytest.mark.parametrize(("clip", "moved"), [(1.0, 1), (0, 3), (None, 3), (5, 3)])
def test_clipping_bounds_the_global_norm(clip, moved):
    net = Level()
    quiet(fk.compile(net, loss=lambda o, t: 3 * o, optimizer="sgd", lr=1.0, grad_clip=clip), zeros(2)).fit(1)
    assert net.weight[...] == pytest.approx(-moved)


def test_the_three_forms_agree():
    results = []
    for options in (
        {"optimizer": "adam", "lr": 0.01},
        {"optimizer": optax.adam, "lr": 0.01},
        {"optimizer": optax.adam(0.01)},
    ):
        net = Net()
        quiet(fk.compile(net, loss="cross_entropy", **options), blobs(16), batch_size=8).fit(2)
        results.append(np.concatenate([array.ravel() for array in weights_of(net)]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["nadam", "radam", "adabelief", "lamb", "adagrad", "adafactor", optax.lbfgs])
def test_other_optimizers_learn(optimizer):
    model = fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy", optimizer=optimizer)
    losses = quiet(model, blobs(32)).fit_one_cycle(20, 0.1).history["loss"]
    assert losses[-1] < 0.95 * losses[0]


def test_optimizer_state_outlives_a_fit_but_not_a_trainer():
    net = Level()
    model = fk.compile(net, loss=mean_output, optimizer=lambda lr: optax.sgd(lr, momentum=0.9), lr=0.1)
    trainer = quiet(model, zeros(2))
    trainer.fit(1)
    trainer.fit(1)
    assert net.weight[...] == pytest.approx(-0.29)
    quiet(model, zeros(2)).fit(1)
    assert net.weight[...] == pytest.approx(-0.39)


def test_a_ready_transformation_refuses_whatever_sets_the_rate():
    trainer = quiet(fk.compile(Level(), loss=mean_output, optimizer=optax.sgd(0.5)), zeros(2))
    for attempt in (
        lambda: trainer.fit(1, lr=0.1),
        lambda: trainer.fit_one_cycle(1),
        lambda: fk.compile(Level(), loss="mse", optimizer=optax.sgd(0.5), lr=0.1),
    ):
        with pytest.raises(ValueError, match="lambda lr"):
            attempt()
    assert list(trainer.fit(1).history) == ["loss"]
    assert trainer.model.module.weight[...] == -0.5


def test_decay_is_not_silently_dropped_for_a_users_optimizer():
    with pytest.raises(ValueError, match="left as given"):
        fk.compile(Level(), loss="mse", optimizer=optax.adam, weight_decay=0.1)


@pytest.mark.parametrize(("x64", "dtype"), [(False, jnp.bfloat16), (True, jnp.float32), (True, jnp.float64)])
def test_weights_keep_their_type(x64, dtype):
    with jax.enable_x64(x64):
        net = nnx.Linear(4, 3, param_dtype=dtype, rngs=nnx.Rngs(0))
        losses = quiet(fk.compile(net, loss="cross_entropy", lr=0.1, grad_clip=1), blobs(16)).fit(5).history["loss"]
    assert (net.kernel.dtype, losses[-1] < losses[0]) == (dtype, True)
