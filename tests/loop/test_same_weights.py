"""A fit reaches the weights of a plain NNX loop, however it is cut into calls or fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, blobs, net_trainer, quiet, same_bits, weights_of

import fitkit as fk


@pytest.mark.parametrize("one_cycle", [False, True])
def test_a_plain_nnx_loop_reaches_the_same_weights(one_cycle):
    x, y = blobs(22)
    weights = np.linspace(0.5, 2, 22)
    net, reference = Net(), Net()
    model = fk.compile(net, loss="cross_entropy", lr=0.01, weight_decay=0.1, grad_clip=0.5)
    trainer = quiet(model, fk.Dataset(x, y, weights=weights), batch_size=8, shuffle=False)
    history = (trainer.fit_one_cycle(4) if one_cycle else trainer.fit(4)).history

    def cycle(start, peak, end):
        def half(a, b, share):
            return a + (b - a) * (1 - jnp.cos(jnp.pi * share)) / 2

        return lambda step: jnp.where(step < 3, half(start, peak, step / 3), half(peak, end, (step - 3) / 9))

    lr, b1 = (cycle(0.01 / 25, 0.01, 1e-7), cycle(0.95, 0.85, 0.95)) if one_cycle else (0.01, 0.9)
    adamw = optax.inject_hyperparams(optax.adamw, static_args="mask")(
        lr, b1, weight_decay=0.1, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    )
    optimizer = nnx.Optimizer(reference, optax.chain(optax.clip_by_global_norm(0.5), adamw), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer, x, y, w):
        def objective(net):
            return jnp.average(optax.softmax_cross_entropy_with_integer_labels(net(x), y), weights=w)

        loss, grads = nnx.value_and_grad(objective)(net)
        optimizer.update(net, grads)
        return loss

    batches = [slice(start, start + 8) for start in (0, 8, 16)] * 4
    losses = [step(reference, optimizer, x[rows], y[rows], weights[rows]) for rows in batches]
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-4)
    for ours, theirs in zip(weights_of(net), weights_of(reference), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.fixture(scope="module")
def whole():
    trainer = net_trainer(dropout=0.3)
    trainer.fit(3)
    return trainer


@pytest.mark.parametrize("steps_per_call", [1, 2, 5, 10_000])
def test_two_fits_equal_one_bit_for_bit_at_any_steps_per_call(whole, steps_per_call):
    trainer = net_trainer(dropout=0.3, steps_per_call=steps_per_call)
    trainer.fit(1)
    trainer.fit(2)
    assert same_bits(weights_of(trainer.model.module), weights_of(whole.model.module))
    assert trainer.state == whole.state
