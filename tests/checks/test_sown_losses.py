import jax.numpy as jnp
import pytest
from flax import linen, nnx
from helpers import blobs, warnings_before_step_1

import fitkit as fk

X, _ = blobs(8)
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")


class Loss(nnx.Variable):
    pass


class Sowing(nnx.Module):
    """`keep(self, term)` is given a term for each row, and what it returns is added to the outputs."""

    def __init__(self, keep):
        self.layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.stored_penalty = nnx.Variable(jnp.zeros(()))
        self.keep = keep

    def __call__(self, x):
        hidden = self.layer(x)
        returned = self.keep(self, (hidden**2).sum(-1))
        return hidden if returned is None or returned is True else hidden + returned[:, None]


class LinenSowing(linen.Module):
    collection: str
    key: str

    @linen.compact
    def __call__(self, x):
        hidden = linen.Dense(4)(x)
        self.sow(self.collection, self.key, (hidden**2).mean())
        return hidden


def told(module):
    return warnings_before_step_1(fk.compile(module, loss="mse"), (X, X))


@pytest.mark.parametrize(
    ("keep", "name"),
    [
        (lambda m, term: m.sow(Loss, "term", term.mean()), "term (Loss)"),
        (lambda m, term: m.sow(Loss, "norm", jnp.linalg.norm(term)), "norm (Loss)"),
        (lambda m, term: m.sow(nnx.Intermediate, "kl", term), "kl (Intermediate)"),
        (lambda m, term: setattr(m, "kl_loss", Loss(0.1 * term.mean())), "kl_loss (Loss)"),
        (lambda m, term: m.stored_penalty.set_value(term.sum()), "stored_penalty (Variable)"),
    ],
)
def test_a_sown_loss_that_nothing_adds_is_told(keep, name):
    (message,) = told(Sowing(keep))
    assert message.startswith(f"The module sows {name!r}, but nothing adds that to the loss")


@pytest.mark.parametrize(("collection", "key"), [("losses", "term"), ("intermediates", "balance")])
def test_a_loss_that_a_linen_module_sows_is_told(collection, key):
    (message,) = told(LinenSowing(collection, key))
    assert message.startswith(f"The module sows '{collection}.{key}'")


def test_a_sown_value_that_is_no_loss_is_not_warned_of():
    assert told(Sowing(lambda m, term: m.sow(nnx.Intermediate, "size", term.mean()))) == []
    assert told(LinenSowing("intermediates", "size")) == []


def test_a_sown_loss_that_is_also_returned_is_not_warned_of():
    def keep(module, term):
        module.sow(Loss, "kl", term.mean())
        return term

    assert told(Sowing(keep)) == []
