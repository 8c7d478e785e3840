"""Train a small denoising diffusion model (Ho et al., 2020) on points of two circles, of radius 1 and 2.

The objective draws its own noise, `ema` averages the weights, and `predict(seed=)` draws new samples. More than 90%
of them lie within 0.15 of a circle, about half on each. Of the noise that they start from, 26% does.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fitkit as fk

LEVELS = 50
BETAS = jnp.linspace(0.03, 0.55, LEVELS) ** 2  # The variance of the noise that each level adds.
SIGNAL = jnp.cumprod(1 - BETAS)  # The share of the data's variance that is left at each level.


class Diffusion(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(2, 64, kernel_init=nnx.initializers.normal(2), rngs=rngs)
        self.level = nnx.Embed(LEVELS, 64, rngs=rngs)
        hidden = nnx.Linear(64, 64, rngs=rngs), nnx.silu, nnx.Linear(64, 64, rngs=rngs), nnx.silu
        self.rest = nnx.Sequential(nnx.silu, *hidden, nnx.Linear(64, 2, rngs=rngs))

    def noise_in(self, points, levels):
        return self.rest(self.first(points) + self.level(levels))

    def __call__(self, blank, rngs):
        """Return a new sample for each row of `blank`, by removing the noise one level at a time."""

        def step_down(points, inputs):
            level, fresh_noise = inputs
            noise = self.noise_in(points, jnp.full(len(points), level))
            mean = (points - BETAS[level] / jnp.sqrt(1 - SIGNAL[level]) * noise) / jnp.sqrt(1 - BETAS[level])
            return mean + (level > 0) * jnp.sqrt(BETAS[level]) * fresh_noise, None

        draws = jax.random.normal(rngs(), (1 + LEVELS, *blank.shape))
        return jax.lax.scan(step_down, draws[0], (jnp.arange(LEVELS), draws[1:]), reverse=True)[0]


def denoising(diffusion, batch):
    level_key, noise_key = jax.random.split(batch.key)
    levels = jax.random.randint(level_key, (len(batch.x),), 0, LEVELS)
    noise = jax.random.normal(noise_key, batch.x.shape)
    signal = SIGNAL[levels, None]
    noisy = jnp.sqrt(signal) * batch.x + jnp.sqrt(1 - signal) * noise
    return (diffusion.noise_in(noisy, levels) - noise) ** 2


random = np.random.default_rng(0)
angles = random.uniform(0, 2 * np.pi, 12_800)
points = random.choice([1.0, 2.0], (12_800, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)

model = fk.compile(Diffusion(nnx.Rngs(0)), objective=denoising, ema=0.99)
trainer = fk.Trainer(model, fk.Dataset(points), batch_size=256, validate_every_steps=1000)
trainer.fit_one_cycle(steps=3000, max_lr=1e-2)

radii = np.linalg.norm(model.predict(np.zeros((2000, 2)), seed=1), axis=1)
share_inner, share_outer = (np.mean(abs(radii - radius) < 0.15) for radius in (1, 2))
print(f"{share_inner:.0%} of the samples are on the inner circle, and {share_outer:.0%} on the outer one")
