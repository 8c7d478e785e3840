"""A small GAN in fitkit, in a hand-written `lax.scan`, and in Keras with a custom `train_step`, in one process.

All take the same two steps of Adam on each batch, and draw new noise for each. A fit is timed whole.
An argument sets the width of the hidden layers.
"""

import os
import statistics
import sys
import time

import jax
import numpy as np
import optax
from flax import nnx

import fitkit as fk

ROWS, BATCH, EPOCHS, REPEATS = 64_000, 64, 20, 7
KERAS_EPOCHS = 4  # Enough to hide its start, and it is slower.
NOISE, RATE = 8, 1e-3
WIDTH = int(sys.argv[1]) if len(sys.argv) > 1 else 64
generator = np.random.default_rng(0)
angles = generator.integers(0, 8, ROWS) * np.pi / 4
X = (np.stack([np.cos(angles), np.sin(angles)], 1) + 0.05 * generator.normal(size=(ROWS, 2))).astype(np.float32)


def network(inputs, outputs, seed):
    rngs = nnx.Rngs(seed)
    first, second, head = (nnx.Linear(a, b, rngs=rngs) for a, b in ((inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)))
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, head)


def discriminator_loss(g, d, x, key):
    fake = g(jax.random.normal(key, (len(x), NOISE)))
    return (jax.nn.softplus(-d(x)) + jax.nn.softplus(d(fake))).mean()


def generator_loss(g, d, x, key):
    return jax.nn.softplus(-d(g(jax.random.normal(key, (len(x), NOISE))))).mean()


def with_fitkit():
    def phase(loss, trainable):
        return fk.Phase(
            lambda gan, batch: loss(gan.g, gan.d, batch.x, batch.key), trainable=trainable, optimizer="adam", lr=RATE
        )

    gan = nnx.Dict(g=network(NOISE, 2, 0), d=network(2, 1, 1))
    model = fk.compile(gan, phases={"d": phase(discriminator_loss, "d"), "g": phase(generator_loss, "g")})
    trainer = fk.Trainer(model, fk.Dataset(X), batch_size=BATCH, progress=False)
    return lambda: trainer.fit(EPOCHS)


def pure_step(apply_g, apply_d):
    """Return one round as a pure function, given each network as a function of its weights and inputs."""
    optimizer = optax.adam(RATE)

    def step(state, x):
        (g, d), (g_state, d_state), key = state
        key, d_key, g_key = jax.random.split(key, 3)

        def loss_of(loss, g, d, key):
            return loss(lambda z: apply_g(g, z), lambda x: apply_d(d, x), x, key)

        d_loss, grads = jax.value_and_grad(loss_of, 2)(discriminator_loss, g, d, d_key)
        updates, d_state = optimizer.update(grads, d_state)
        d = optax.apply_updates(d, updates)
        g_loss, grads = jax.value_and_grad(loss_of, 1)(generator_loss, g, d, g_key)
        updates, g_state = optimizer.update(grads, g_state)
        return ((optax.apply_updates(g, updates), d), (g_state, d_state), key), (d_loss, g_loss)

    return step, optimizer


def hand_written():
    (g_graph, g), (d_graph, d) = nnx.split(network(NOISE, 2, 0)), nnx.split(network(2, 1, 1))
    step, optimizer = pure_step(lambda g, z: nnx.merge(g_graph, g)(z), lambda d, x: nnx.merge(d_graph, d)(x))
    state = ((g, d), (optimizer.init(g), optimizer.init(d)), jax.random.key(0))
    data = jax.device_put(X)
    epoch = jax.jit(
        lambda state, x, batches: jax.lax.scan(lambda state, rows: step(state, x[rows]), state, batches),
        donate_argnums=0,
    )

    def train():
        nonlocal state
        for _ in range(EPOCHS):
            state, losses = epoch(state, data, generator.permutation(ROWS).reshape(-1, BATCH))
            jax.device_get(losses)

    return train


def with_keras(**options):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def dense(inputs, outputs):
        hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(2)]
        return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])

    class Gan(keras.Model):
        """Its state is laid out as Keras's JAX trainer passes it. The key is the one non-trainable weight."""

        def __init__(self):
            super().__init__()
            self.g, self.d = dense(NOISE, 2), dense(2, 1)
            self.key = self.add_weight((2,), "zeros", "uint32", trainable=False)
            self.built = True

        def train_step(self, state, x):
            weights, (key,), moments, metrics = state
            count = len(self.g.trainable_variables)
            g, d = weights[:count], weights[count:]
            key, d_key, g_key = jax.random.split(key, 3)

            def loss_of(loss, g, d, key):
                return loss(
                    lambda z: self.g.stateless_call(g, [], z)[0], lambda x: self.d.stateless_call(d, [], x)[0], x, key
                )

            g_state, d_state = moments[: len(adams[0].variables)], moments[len(adams[0].variables) :]
            d_loss, grads = jax.value_and_grad(loss_of, 2)(discriminator_loss, g, d, d_key)
            d, d_state = adams[1].stateless_apply(d_state, grads, d)
            g_loss, grads = jax.value_and_grad(loss_of, 1)(generator_loss, g, d, g_key)
            g, g_state = adams[0].stateless_apply(g_state, grads, g)
            return {"d_loss": d_loss, "g_loss": g_loss}, (g + d, [key], g_state + d_state, metrics)

    class Both(keras.optimizers.Optimizer):
        """Shows the variables of two optimizers to a trainer that carries those of one."""

        @property
        def variables(self):
            return [variable for adam in adams for variable in adam.variables]

    gan = Gan()
    adams = [keras.optimizers.Adam(RATE) for _ in range(2)]
    for adam, part in zip(adams, (gan.g, gan.d), strict=True):
        adam.build(part.trainable_variables)
    both = Both(RATE)
    both.built = True
    gan.compile(both, **options)
    return lambda: gan.fit(X, batch_size=BATCH, epochs=KERAS_EPOCHS, verbose=0)


def main():
    contenders = {
        "fitkit": with_fitkit(),
        "hand-written scan": hand_written(),
        "Keras": with_keras(),
        "Keras, 32 steps a call": with_keras(steps_per_execution=32),
    }
    seconds = {name: [] for name in contenders}
    for _ in range(1 + REPEATS):
        for name, train in contenders.items():
            start = time.perf_counter()
            train()
            epochs = KERAS_EPOCHS if name.startswith("Keras") else EPOCHS
            seconds[name].append((time.perf_counter() - start) / epochs)

    print(f"jax {jax.__version__}, width {WIDTH}, {REPEATS} interleaved runs.")
    print("Time as a multiple of fitkit's: median (lowest to highest)")
    for name, times in seconds.items():
        ratios = np.divide(times, seconds["fitkit"])[1:]
        step = statistics.median(times[1:]) / (ROWS / BATCH) * 1e6
        print(f"{name:24}{step:7.1f} us a step  {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
