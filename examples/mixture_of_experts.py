"""Train a mixture of experts on scikit-learn's digits (UCI; Alpaydin and Kaynak), with and without a balancing loss.

A router sends each digit to one of eight experts. The layer sows the balancing loss of the Switch Transformer (Fedus
et al., 2022), and a penalty takes it from `batch.sown`. Without it, one expert gets most digits. With it, each
gets more than 5% of the held-out digits, and the accuracy stays above 93%.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from sklearn.datasets import load_digits

import fitkit as fk

EXPERTS, WIDTH = 8, 32


class Mixture(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Linear(64, WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=rngs)
        self.experts = nnx.LinearGeneral(WIDTH, (EXPERTS, WIDTH), rngs=rngs)
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def choice(self, pixels):
        return self.router(nnx.relu(self.stem(pixels))).argmax(axis=1)

    def __call__(self, pixels):
        features = nnx.relu(self.stem(pixels))
        gates = nnx.softmax(self.router(features))
        is_chosen = nnx.one_hot(gates.argmax(axis=1), EXPERTS)
        # This is 1 if the rows are spread evenly, and EXPERTS if one expert is sure to get them all.
        self.sow(nnx.Intermediate, "balance", EXPERTS * is_chosen.mean(axis=0) @ gates.mean(axis=0))
        # The experts are so small that it is quickest to run them all, and keep the answer of the chosen one.
        answers = nnx.relu(self.experts(features))
        return self.head(jnp.einsum("re,rew->rw", is_chosen * gates, answers))


def train_with(strength):
    """Return the accuracy on the held-out digits, and the share of them that each expert gets."""
    penalties = {"balance": lambda module, batch: strength * sum(batch.sown["balance"])}
    model = fk.compile(Mixture(nnx.Rngs(0)), loss="cross_entropy", penalties=penalties)
    fk.Trainer(model, train, batch_size=64, drop_last=True, progress=False).fit_one_cycle(30, max_lr=1e-2)
    load = np.bincount(model.predict(test.x, method="choice"), minlength=EXPERTS) / len(test)
    return np.mean(model.predict(test.x).argmax(axis=1) == test.y), load


x, y = load_digits(return_X_y=True)
train, test = fk.Dataset(x / 16, y).split(0.2, stratify=True)

results = {"without balancing": train_with(0), "with balancing": train_with(0.3)}
for name, (accuracy, load) in results.items():
    print(f"{name:>17}: accuracy {accuracy:.1%}, load", *(f"{share:4.0%}" for share in load))
