"""Train a variational autoencoder on scikit-learn's handwritten digits (UCI; Alpaydin and Kaynak).

The weight of the KL term rises from 0 to 1 with `batch.step`, so that the decoder learns to use the code before the
code is taxed. On held-out digits the negative ELBO is below 21 nats; independent pixels need more than 24.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import fitkit as fk

CODE_SIZE, WARM_UP_STEPS = 8, 500


class VAE(nnx.Module):
    def __init__(self, rngs):
        self.encoder = nnx.Sequential(
            nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 2 * CODE_SIZE, rngs=rngs)
        )
        self.decoder = nnx.Sequential(nnx.Linear(CODE_SIZE, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 64, rngs=rngs))

    def __call__(self, codes):
        return nnx.sigmoid(self.decoder(codes))


def negative_elbo(vae, batch):
    mean, log_variance = jnp.split(vae.encoder(batch.x), 2, axis=1)
    codes = mean + jnp.exp(log_variance / 2) * jax.random.normal(batch.key, mean.shape)
    reconstruction = optax.sigmoid_binary_cross_entropy(vae.decoder(codes), batch.x).sum(axis=1)
    kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=1) / 2
    # Validation has the whole term from the start, so that its scores can be compared with each other.
    kl_weight = jnp.minimum(1, batch.step / WARM_UP_STEPS) if batch.train else 1
    return reconstruction + kl_weight * kl, {"reconstruction": reconstruction, "kl": kl}


is_inked = load_digits().data >= 8
train, valid = fk.Dataset(is_inked.astype("float32")).split(0.2)

model = fk.compile(VAE(nnx.Rngs(0)), objective=negative_elbo)
trainer = fk.Trainer(model, train, valid, batch_size=64, drop_last=True, validate_every_steps=300)
trainer.fit_one_cycle(steps=1500, max_lr=5e-3)

new_digits = model.predict(np.random.default_rng(0).normal(size=(8, CODE_SIZE))).reshape(8, 8, 8)
for row in new_digits.swapaxes(0, 1):
    print("  ".join("".join(" .+#"[int(3.99 * ink)] for ink in digit) for digit in row))

scores = trainer.evaluate()
ink = (train.x.sum(axis=0) + 1) / (len(train) + 2)
baseline = -np.log(np.where(valid.x, ink, 1 - ink)).sum(axis=1).mean()
print(f"negative ELBO {scores['loss']:.1f} nats, with KL {scores['kl']:.1f}; independent pixels {baseline:.1f}")
