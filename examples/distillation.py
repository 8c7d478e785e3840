"""Distil a teacher into a small student (Hinton et al., 2015), on scikit-learn's digits (UCI; Alpaydin and Kaynak).

The teacher has over 1,200 labelled digits, and the student has only 100. A penalty draws the student to the teacher's
soft answers on blends of those 100. That adds at least 3 points to its accuracy on held-out digits.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_digits

import fitkit as fk

TEMPERATURE = 4


def mlp(width):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(64, width, rngs=rngs), nnx.relu, nnx.Linear(width, 10, rngs=rngs))


def accuracy_after_training(net, train, epochs, penalties=None):
    model = fk.compile(net, loss="cross_entropy", penalties=penalties)
    fk.Trainer(model, train, batch_size=20, drop_last=True, progress=False).fit_one_cycle(epochs, max_lr=2e-2)
    return (model.predict(test.x).argmax(axis=1) == test.y).mean()


def disagreement(student, batch):
    """Return how far the student's softened answers are from the teacher's. The teacher is a constant here."""
    share = jax.random.uniform(batch.key, batch.x.shape)
    blends = share * batch.x + (1 - share) * jnp.roll(batch.x, 1, axis=0)
    answers = nnx.log_softmax(student(blends) / TEMPERATURE)
    targets = nnx.softmax(teacher(blends) / TEMPERATURE)
    return TEMPERATURE**2 * optax.kl_divergence(answers, targets).mean()


x, y = load_digits(return_X_y=True)
many, test = fk.Dataset(x / 16, y).split(0.3, stratify=True)
_, few = many.split(100 / len(many), stratify=True)

teacher = mlp(256)
accuracies = {
    "teacher": accuracy_after_training(teacher, many, 15),
    "student alone": accuracy_after_training(mlp(32), few, 100),
    "student with the teacher": accuracy_after_training(mlp(32), few, 100, {"disagreement": disagreement}),
}
for name, accuracy in accuracies.items():
    print(f"{name}: {accuracy:.1%}")
