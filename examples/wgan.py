"""Train a Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017) on a ring of eight Gaussians.

The critic and the generator are two phases, each with its own optimizer. The samples cover all eight modes, and more
than 65% of them lie within three standard deviations of one. Of the real points, 99% do.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fitkit as fk

NOISE_SIZE, SPREAD = 4, 0.1
ANGLES = np.arange(8) * 2 * np.pi / 8
MODES = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


def mlp(inputs, outputs, rngs):
    hidden = nnx.Linear(inputs, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 64, rngs=rngs), nnx.relu
    return nnx.Sequential(*hidden, nnx.Linear(64, outputs, rngs=rngs))


class GAN(nnx.Module):
    def __init__(self, rngs):
        self.generator = mlp(NOISE_SIZE, 2, rngs)
        self.critic = mlp(2, 1, rngs)

    def __call__(self, noise):
        return self.generator(noise)


def critic_objective(gan, batch):
    noise_key, mix_key = jax.random.split(batch.key)
    real = batch.x
    fake = gan(jax.random.normal(noise_key, (len(real), NOISE_SIZE)))
    between = fake + jax.random.uniform(mix_key, (len(real), 1)) * (real - fake)
    gradients = jax.grad(lambda points: gan.critic(points).sum())(between)
    slopes = jnp.sqrt((gradients**2).sum(axis=1, keepdims=True) + 1e-12)
    return gan.critic(fake) - gan.critic(real) + nnx.relu(slopes - 1) ** 2  # Only slopes above 1 are penalised.


def generator_objective(gan, batch):
    return -gan.critic(gan(jax.random.normal(batch.key, (len(batch.x), NOISE_SIZE))))


def adam(lr):
    return optax.adam(lr, b1=0.5, b2=0.9)  # Each player's target moves, so both keep little momentum.


random = np.random.default_rng(0)
points = MODES[random.integers(8, size=12_800)] + SPREAD * random.normal(size=(12_800, 2))

phases = {
    "critic": fk.Phase(critic_objective, trainable="critic", optimizer=adam, lr=4e-3, repeat=3),
    "generator": fk.Phase(generator_objective, trainable="generator", optimizer=adam, lr=2e-3),
}
model = fk.compile(GAN(nnx.Rngs(0)), phases=phases)
trainer = fk.Trainer(model, fk.Dataset(points), batch_size=128, validate_every_steps=500)
trainer.fit(steps=2000, lr=optax.cosine_decay_schedule(4e-3, 2000))

samples = model.predict(random.normal(size=(2000, NOISE_SIZE)))
is_near = np.linalg.norm(samples[:, None] - MODES, axis=2) < 3 * SPREAD
modes_covered = np.sum(is_near.mean(axis=0) > 0.04)
share_near = is_near.any(axis=1).mean()
print(f"{modes_covered} of 8 modes are covered, and {share_near:.0%} of the samples are near one")
