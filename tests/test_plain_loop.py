"""A fit of a random model, loss, optimizer and route for the data equals a plain Optax loop, and warns of nothing."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from flax import linen, nnx
from helpers import quiet

import fitkit as fk

COLUMNS = ["a", "b", "c", "d"]
LR = 0.02


class Layers(linen.Module):
    outputs: int

    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.outputs)(linen.LayerNorm()(linen.gelu(linen.Dense(5)(x))))


def dense(outputs, rngs):
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.tanh, nnx.Linear(5, outputs, rngs=rngs))


def normalized(outputs, rngs):
    first = nnx.Linear(4, 5, use_bias=False, rngs=rngs)
    return nnx.Sequential(first, nnx.BatchNorm(5, momentum=0.3, rngs=rngs), nnx.elu, nnx.Linear(5, outputs, rngs=rngs))


def convolutional(outputs, rngs):
    body = [lambda x: x[..., None], nnx.Conv(1, 3, (2,), rngs=rngs), nnx.tanh, lambda h: h.mean(1)]
    return nnx.Sequential(*body, nnx.Linear(3, outputs, rngs=rngs))


def in_linen(outputs, rngs):
    return nnx.bridge.ToNNX(Layers(outputs), rngs=rngs).lazy_init(jnp.ones((1, 4)))


def log_cosh(outputs, targets):
    return jnp.log(jnp.cosh(outputs - targets)).mean()


# What fitkit is given, the same as a function of Optax's, the number of outputs, and the targets for some inputs.
LOSSES = [
    ("mse", optax.squared_error, 2, lambda x: x[:, :2] * x[:, 2:]),
    ("mse", lambda o, y: (o[:, 0] - y) ** 2, 1, lambda x: x.sum(1)),
    ("huber", optax.huber_loss, 2, lambda x: 2 * x[:, :2]),
    ("cross_entropy", optax.softmax_cross_entropy_with_integer_labels, 3, lambda x: x[:, :3].argmax(1)),
    ("cross_entropy", optax.softmax_cross_entropy, 4, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    ("binary_cross_entropy", optax.sigmoid_binary_cross_entropy, 2, lambda x: (x[:, :2] > 0).astype(np.float32)),
    (log_cosh, lambda o, y: log_cosh(o[:, 0], y), 1, lambda x: x[:, 0]),
]
# What fitkit is given, and the transformation that it stands for.
OPTIMIZERS = [
    ("sgd", optax.sgd(LR)),
    ("rmsprop", optax.rmsprop(LR)),
    ("adamw", optax.adamw(LR, weight_decay=0.01, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params))),
    (optax.nadam, optax.nadam(LR)),
    (optax.inject_hyperparams(optax.adam), optax.adam(LR)),
    (lambda lr: optax.MultiSteps(optax.sgd(lr, momentum=0.9), 2), optax.MultiSteps(optax.sgd(LR, momentum=0.9), 2)),
    (optax.adagrad(optax.linear_schedule(LR, 0, 20)),) * 2,
]


def batches_of(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]


def memory_mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def frames_in_turning_order(x, y, size, _):
    frames = batches_of(pd.DataFrame(x, columns=COLUMNS), y, size)
    return fk.Stream([(frame[list(np.roll(COLUMNS, -turn))], y) for turn, (frame, y) in enumerate(frames)])


ROUTES = [
    lambda x, y, size, folder: (x, y),
    lambda x, y, size, folder: fk.Dataset(x.tolist(), y.tolist()),
    lambda x, y, size, folder: fk.Dataset(pd.DataFrame(x, columns=COLUMNS, dtype=float), y),
    lambda x, y, size, folder: fk.Dataset(pl.DataFrame(x, schema=COLUMNS, orient="row"), y),
    lambda x, y, size, folder: fk.Dataset(memory_mapped(x, folder / "x.npy"), y),
    lambda x, y, size, folder: fk.Dataset.from_source(list(zip(x, y, strict=True))),
    lambda x, y, size, folder: fk.Stream(batches_of(x, y, size)),
    lambda x, y, size, folder: fk.Stream(lambda: iter(batches_of(jnp.asarray(x), y, size))),
    frames_in_turning_order,
]


def plain_loop(module, loss, optimizer, batches):
    """Train the module in place, and return each step's loss."""
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def objective(params, rest, x, y):
        copy = nnx.merge(graph, params, rest, copy=True)
        return loss(copy(x), y).mean(), nnx.state(copy, nnx.Not(nnx.Param))

    @jax.jit
    def step(params, rest, state, x, y):
        (value, rest), grads = jax.value_and_grad(objective, has_aux=True)(params, rest, x, y)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), rest, state, value

    state = optimizer.init(params)
    losses = []
    for x, y in batches:
        params, rest, state, value = step(params, rest, state, x, y)
        losses.append(value)
    nnx.update(module, params, rest)
    return losses


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 36))])
def test_a_random_fit_equals_a_plain_loop(seed, tmp_path):
    draw = random.Random(seed)
    build = draw.choice([dense, normalized, convolutional, in_linen])
    loss, plain_loss, outputs, targets_for = draw.choice(LOSSES)
    optimizer, plain_optimizer = draw.choice(OPTIMIZERS)
    clip = draw.choice([None, 0.3])
    accumulate = 1 if build is normalized else draw.choice([1, 2])
    size = draw.choice([4, 6])
    x = np.random.default_rng(seed).normal(size=(draw.choice([24, 27]), 4)).astype(np.float32)
    y = targets_for(x)

    module = build(outputs, nnx.Rngs(seed))
    options = {} if isinstance(optimizer, optax.GradientTransformation) else {"lr": LR}
    if build is in_linen:
        options["variables"] = {"params": nnx.to_pure_dict(nnx.state(module, nnx.Param))}
    given = Layers(outputs) if build is in_linen else nnx.clone(module)
    model = fk.compile(given, loss=loss, optimizer=optimizer, grad_clip=clip, accumulate=accumulate, **options)
    data = ROUTES[seed % len(ROUTES)](x, y, size, tmp_path)
    history = quiet(model, data, data, batch_size=size, shuffle=False).fit(2).history

    if clip:
        plain_optimizer = optax.chain(optax.clip_by_global_norm(clip), plain_optimizer)
    losses = plain_loop(module, plain_loss, plain_optimizer, 2 * batches_of(x, y, size * accumulate))
    module.eval()
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-3)
    np.testing.assert_allclose(history["val_loss"][-1], plain_loss(module(x), y).mean(), rtol=1e-3)
    np.testing.assert_allclose(model.predict(x), module(x), atol=1e-3)
