"""What a user's function reads from outside holds from the next epoch or interval on, once it has changed."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, Net, blobs, hook, quiet, zeros

import fitkit as fk
from fitkit.tracing.closures import CapturedState

FACTOR = 1.0


def in_a_variable():
    factor = nnx.Variable(jnp.array(1.0))
    return lambda o, y: factor[...] * o, lambda value: factor.set_value(jnp.array(value))


def in_a_dict():
    settings = {"factor": 1.0}
    return lambda o, y: settings["factor"] * o, lambda value: settings.update(factor=value)


def in_an_array():
    factors = np.ones(1, np.float32)
    return lambda o, y: float(factors[0]) * o, factors.fill


def in_a_cell():
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return lambda o, y: factor * o, change


def in_a_global():
    globals()["FACTOR"] = 1.0
    return lambda o, y: FACTOR * o, lambda value: globals().update(FACTOR=value)


def in_a_partial():
    settings = types.SimpleNamespace(factor=1.0)
    loss = functools.partial(lambda settings, o, y: settings.factor * o, settings)
    return loss, functools.partial(setattr, settings, "factor")


def in_a_class():
    class Scaled:
        factor = 1.0

        def __call__(self, o, y):
            return self.factor * o

    return Scaled(), functools.partial(setattr, Scaled, "factor")


@pytest.mark.parametrize(
    "kept", [in_a_variable, in_a_dict, in_an_array, in_a_cell, in_a_global, in_a_partial, in_a_class]
)
def test_a_factor_that_a_callback_changes_reaches_training_and_validation(kept):
    loss, change = kept()
    model = fk.compile(Level(), loss=loss, optimizer="sgd", lr=1)
    history = quiet(model, zeros(1), zeros(1)).fit(2, callbacks=[hook(on_epoch_end=lambda *_: change(3.0))]).history
    assert model.module.weight[...] == -1 - 3
    assert list(history["val_loss"]) == [-1, 3 * -4]


def test_an_item_that_moves_from_one_list_to_the_next_is_a_change():
    first, second = [1, 2], [3]
    captured = CapturedState([first, second])
    first.append(second.pop())
    assert captured.has_changed()


def test_a_setting_of_the_users_optimizer_that_a_callback_changes_holds():
    settings = {"factor": 1.0}
    model = fk.compile(Level(), loss=lambda o, y: o, optimizer=lambda lr: optax.sgd(lr * settings["factor"]), lr=1)
    quiet(model, zeros(1)).fit(2, callbacks=[hook(on_epoch_end=lambda *_: settings.update(factor=3.0))])
    assert model.module.weight[...] == -1 - 3


def test_nothing_is_traced_again_while_nothing_changes():
    calls = []

    def counting(outputs, targets):
        calls.append(1)
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets)

    counts = []
    trainer = quiet(fk.compile(Net(0.5), loss=counting), blobs(8), blobs(8))
    trainer.fit(3, callbacks=[hook(on_epoch_end=lambda *_: counts.append(len(calls)))])
    assert counts == counts[:1] * 3


def by_custom_gradient(settings):
    return jax.custom_gradient(lambda x: (x, lambda gradient: settings["factor"] * gradient))


def by_a_rule_for_a_library_function(settings):
    function = jax.custom_jvp(jnp.positive)
    function.defjvp(lambda primals, tangents: (primals[0], settings["factor"] * tangents[0]))
    return function


@pytest.mark.parametrize("make", [by_custom_gradient, by_a_rule_for_a_library_function])
def test_a_factor_that_only_a_derivative_reads_may_change_between_fits(make):
    settings = {"factor": 1.0}
    scaled = make(settings)
    trainer = quiet(fk.compile(Level(), loss=lambda o, y: scaled(o), optimizer="sgd", lr=1), zeros(1))
    trainer.fit(1)
    settings["factor"] = 0.0
    trainer.fit(1)
    assert trainer.model.module.weight[...] == -1
