import pytest
from flax import nnx
from helpers import ROOT, output_of, quiet
from sklearn.datasets import load_digits

import fitkit as fk
from benchmarks.datasets import fashion_mnist


def accuracy(sizes, train, valid, batch_size, epochs):
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(*sizes[:2], rngs=rngs), nnx.relu, nnx.Linear(*sizes[1:], rngs=rngs))
    trainer = quiet(fk.compile(net, loss="cross_entropy"), train, valid, batch_size=batch_size)
    score = trainer.fit_one_cycle(epochs, 3e-3).history["val_accuracy"][-1]
    print(f"accuracy {score:.4f}")
    return score


def test_digits():
    x, y = load_digits(return_X_y=True)
    assert accuracy((64, 128, 10), *fk.Dataset(x / 16, y).split(0.2, stratify=True), 32, 30) >= 0.96


@pytest.mark.slow
def test_fashion_mnist():
    train, test = ((x.reshape(-1, 784) / 255, y) for x, y in map(fashion_mnist, ("train", "t10k")))
    assert accuracy((784, 256, 10), train, test, 128, 10) >= 0.885


@pytest.mark.slow
def test_the_demo_runs():
    assert "held-out digits are wrong" in output_of((ROOT / "examples" / "digits.py").read_text())
