"""Optax's wrappers and unusual optimizers, against a plain loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, mean_output, quiet, zeros
from optax import contrib

import fitkit as fk

STEPS = 6
slow = pytest.mark.slow


def bowl(outputs, _targets):
    return (outputs - 3) ** 2


def plain_loop(optimizer, keywords=lambda loss_fn, params: {}, params=None):
    def loss_fn(params):
        return bowl(getattr(params, "fast", params)["weight"], None)

    @jax.jit
    def step(params, state):
        grads = jax.grad(loss_fn)(getattr(params, "fast", params))
        updates, state = optimizer.update(grads, state, params, **keywords(loss_fn, params))
        return optax.apply_updates(params, updates), state

    params = params or {"weight": jnp.float32(1)}
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return params


def fitted(optimizer, **options):
    net = Level(1.0)
    quiet(fk.compile(net, loss=bowl, optimizer=optimizer, **options), zeros(STEPS // 2), batch_size=1).fit(2)
    return float(net.weight[...])


def sam(lr, **options):
    return contrib.sam(optax.sgd(lr), optax.chain(contrib.normalize(), optax.sgd(0.3)), **options)


class Handwritten:
    """It is no Optax type, and its `update` takes no keywords."""

    def __init__(self, lr):
        self.lr = lr

    def init(self, params):
        return ()

    def update(self, grads, state, params=None):
        return jax.tree.map(lambda grad: -self.lr * grad, grads), state


def scaled_by_the_loss(lr):
    def update(grads, state, params=None, *, loss):
        return jax.tree.map(lambda grad: -lr * grad / loss, grads), state

    return optax.GradientTransformationExtraArgs(lambda params: (), update)


@pytest.mark.parametrize(
    "build",
    [
        lambda lr: optax.MultiSteps(optax.sgd(lr, momentum=0.5), 2),
        lambda lr: optax.chain(optax.clip(3.0), sam(lr)),
        Handwritten,
        pytest.param(sam, marks=slow),
        pytest.param(lambda lr: optax.MultiSteps(sam(lr), 3), marks=slow),
        pytest.param(lambda lr: optax.apply_if_finite(optax.MultiSteps(optax.adam(lr), 2), 1), marks=slow),
    ],
)
def test_a_wrapper_trains_as_in_a_plain_loop(build):
    assert fitted(build, lr=0.1) == pytest.approx(float(plain_loop(build(0.1))["weight"]), rel=1e-5)


def test_any_object_with_init_and_update_is_a_ready_transformation():
    assert fitted(optax.MultiSteps(optax.sgd(0.25), 3)) == 2.5


@pytest.mark.parametrize(
    ("build", "keywords"),
    [
        (lambda lr: sam(lr, opaque_mode=True), lambda fn, _: {"grad_fn": lambda params, _: jax.grad(fn)(params)}),
        pytest.param(contrib.sophia, lambda fn, _: {"obj_fn": fn}, marks=slow),
        pytest.param(scaled_by_the_loss, lambda fn, params: {"loss": fn(params)}, marks=slow),
        pytest.param(optax.polyak_sgd, lambda fn, params: {"value": fn(params)}, marks=slow),
    ],
)
def test_an_optimizer_gets_the_keywords_that_it_needs(build, keywords):
    assert fitted(build, lr=0.1) == pytest.approx(float(plain_loop(build(0.1), keywords)["weight"]), rel=1e-5)


def test_a_lookahead_trains_its_fast_weights_and_gives_the_slow_ones(caplog):
    optimizer = optax.lookahead(optax.sgd(0.1), sync_period=4, slow_step_size=0.5)
    expected = plain_loop(optimizer, params=optax.LookaheadParams.init_synced({"weight": jnp.float32(1)}))
    assert fitted(optimizer) == pytest.approx(float(expected.slow["weight"]))
    assert fitted(optimizer, eval_params=lambda _, both: both.fast) == pytest.approx(float(expected.fast["weight"]))
    assert not caplog.records


def test_updates_that_jump_back_are_not_scaled():
    with pytest.raises(ValueError, match=r"optax\.partition"):
        fitted(sam, lr_scales={"weight": 0.5})


def test_an_optimizer_that_needs_a_gradient_for_each_row_is_refused():
    with pytest.raises(ValueError, match="a gradient for each row"):
        fitted(contrib.dpsgd(0.1, 1.0, 1.0, 0))


class KeptRate(NamedTuple):
    lr: jax.Array


def keeping_its_rate(lr, change=lambda rate: rate):
    def update(grads, state, params=None):
        return jax.tree.map(lambda grad: -state.lr * grad, grads), KeptRate(change(state.lr))

    return optax.GradientTransformation(lambda params: KeptRate(jnp.asarray(lr)), update)


injected_sgd = optax.inject_hyperparams(optax.sgd)


def weight_after_rates(optimizer, rates, **options):
    """The gradient is 1, and each fit is two steps."""
    model = fk.compile(Level(), loss=mean_output, optimizer=optimizer, **options)
    trainer = quiet(model, zeros(2), batch_size=1)
    for rate in rates:
        trainer.fit(1, lr=rate)
    return float(model.module.weight[...])


@pytest.mark.parametrize(
    "build",
    [
        injected_sgd,
        lambda lr: optax.chain(optax.clip(5.0), keeping_its_rate(2 * lr), optax.scale(0.5)),
        pytest.param(lambda lr: optax.chain(optax.add_decayed_weights(0 * lr), injected_sgd(lr)), marks=slow),
        pytest.param(lambda lr: optax.apply_if_finite(optax.MultiSteps(injected_sgd(lr), 1), 1), marks=slow),
        pytest.param(lambda lr: injected_sgd(optax.constant_schedule(lr)), marks=slow),
    ],
)
def test_a_rate_that_init_stores_follows_each_step(build):
    assert weight_after_rates(build, [1.0, lambda step: 0.25 * (step + 1)]) == -2.75


def test_a_first_rate_that_is_kept_for_comparison_stays():
    def relative(lr):
        return optax.chain(keeping_its_rate(1 / lr), optax.scale(lr))

    assert weight_after_rates(relative, [1.0, 0.5]) == -3


def halving(lr):
    return keeping_its_rate(lr, lambda rate: rate / 2)


def test_a_rate_that_goes_its_own_way_is_left_alone():
    assert weight_after_rates(halving, [1.0, 1.0]) == -1.875


def test_changing_a_rate_that_goes_its_own_way_is_told():
    with pytest.warns(fk.FitWarning, match="reads it only when its state is made"):
        weight_after_rates(halving, [1.0, 0.5])


def test_a_function_that_ignores_its_rate_is_told_once():
    with pytest.warns(fk.FitWarning, match="does not use its argument") as told:
        assert weight_after_rates(lambda lr: optax.sgd(0.5), [1.0, 1.0], grad_clip=5) == -2
    assert len(told) == 1


def test_a_function_that_needs_a_python_number_is_told_the_fix():
    with pytest.raises(TypeError, match="give any schedule to the fit"):
        weight_after_rates(lambda lr: optax.sgd(float(lr)), [1.0])


def test_the_default_rate_beside_a_ready_transformation_is_told_if_it_is_passed():
    with pytest.warns(fk.FitWarning, match="lr=0.001 has no effect"):
        fk.compile(Level(), loss="mse", optimizer=optax.sgd(1.0), lr=1e-3)
    fk.compile(Level(), loss="mse", optimizer=optax.sgd(1.0), lr=1e-3, allow="ignored_lr")


class Distance(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros((), jnp.complex64))

    def __call__(self, x):
        offset = self.weight[...] - (1 + 1j)
        return jnp.full(len(x), offset.real**2 + offset.imag**2)


def conjugating_sgd(lr):
    return optax.chain(optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads)), optax.sgd(lr))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": conjugating_sgd},
        pytest.param({"optimizer": optax.sgd, "accumulate": 2}, marks=slow),
        pytest.param({"optimizer": lambda lr: contrib.split_real_and_imaginary(optax.sgd(lr))}, marks=slow),
    ],
)
def test_complex_weights_descend(options):
    net = Distance()
    quiet(fk.compile(net, loss=mean_output, lr=0.25, **options), zeros(2)).fit(3)
    assert complex(net.weight[...]) == pytest.approx(0.875 + 0.875j)


def test_a_complex_gradient_is_measured_and_clipped_by_its_modulus():
    net = Distance()
    model = fk.compile(net, loss=mean_output, optimizer="sgd", lr=1, grad_clip=1)
    history = quiet(model, zeros(2), track_grad_norm=True).fit(1).history
    assert (history["grad_norm"][0], complex(net.weight[...])) == pytest.approx((np.sqrt(8), (1 + 1j) / np.sqrt(2)))
