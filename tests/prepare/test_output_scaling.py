import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import quiet

import fitkit as fk

X = np.random.default_rng(0).normal([1500, 3, 1980], [500, 1, 20], (32, 3))
Y = X @ [[200, 0], [1e4, 1e-3], [100, 0]]
PRICE = Y[:, :1]


def standardized(array):
    return (array - array.mean(0)) / array.std(0)


def linear(outputs=1):
    return nnx.Linear(3, outputs, rngs=nnx.Rngs(0))


def fitted(x, y, loss, prepare=None, **options):
    model = fk.compile(linear(y.shape[1]), loss=loss, optimizer="sgd", lr=0.1, prepare=prepare, **options)
    return model, quiet(model, (x, y)).fit(3).history


@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_the_gradient_is_that_of_the_scaled_target(loss):
    by_hand, scaled_history = fitted(standardized(X), standardized(Y), loss)
    model, history = fitted(X, Y, loss, fk.Standardize((X, Y)))
    np.testing.assert_allclose(model.module.kernel[...], by_hand.module.kernel[...], atol=1e-5)
    np.testing.assert_allclose(model.predict(X), by_hand.predict(standardized(X)) * Y.std(0) + Y.mean(0), rtol=1e-4)
    if loss == "huber":
        np.testing.assert_allclose(history["loss"], scaled_history["loss"], rtol=1e-4)


def test_scores_and_losses_are_in_the_targets_units():
    model = fk.compile(linear(), loss="mse", metrics=["mae"], lr=1e-9, prepare=fk.Standardize((X, PRICE)), accumulate=2)
    errors = model.predict(X) - PRICE
    history = quiet(model, (X, PRICE), (X, PRICE), batch_size=16).fit(1).history
    losses = [history["loss"][0], history["val_loss"][0], history.steps["loss"][0]]
    np.testing.assert_allclose(losses, np.mean(errors**2), rtol=1e-4)
    np.testing.assert_allclose([history["mae"][0], history["val_mae"][0]], np.mean(abs(errors)), rtol=1e-4)
    predictions = model.get_preds((X, PRICE))
    np.testing.assert_allclose(predictions.losses, errors[:, 0] ** 2, rtol=1e-3)
    np.testing.assert_array_equal(predictions.targets, PRICE)


def test_a_users_loss_of_the_errors_trains_as_the_built_in_one():
    prepare = fk.Standardize((X, PRICE))
    _, own = fitted(X, PRICE, lambda outputs, targets: (outputs - targets) ** 2, prepare)
    _, built_in = fitted(X, PRICE, "mse", prepare)
    np.testing.assert_allclose(own["loss"], built_in["loss"], rtol=1e-3)


def poisson(outputs, targets):
    return jnp.exp(outputs) - targets * outputs


def test_a_poisson_loss_gets_the_counts_and_the_modules_own_outputs():
    counts = np.arange(32.0)[:, None] % 7
    model = fk.compile(linear(), loss=poisson, prepare=fk.Standardize((X, counts)))
    expected = poisson(model.module(standardized(X)), counts).mean()
    assert model.evaluate((X, counts))["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_a_large_target_that_stays_unscaled_is_warned_of():
    with pytest.warns(fk.FitWarning, match="does not scale the target y, since the loss"):
        fk.compile(linear(), loss=poisson, prepare=fk.Standardize((X, PRICE)))


def test_class_numbers_are_not_scaled():
    labels = np.arange(32) % 3
    model = fk.compile(linear(3), loss="cross_entropy", prepare=fk.Standardize((X, labels)))
    np.testing.assert_allclose(model.predict(X), model.module(standardized(X)), atol=1e-5)


def test_of_several_outputs_only_the_quantity_is_converted():
    y = {"price": PRICE, "kind": np.arange(32) % 3}
    module = fk.Functional(lambda w, x: {"price": x[:, :1] * w["w"], "kind": x}, {"w": np.ones(1, "f4")})
    model = fk.compile(module, loss={"price": "mae", "kind": "cross_entropy"}, prepare=fk.Standardize((X, y)))
    outputs = model.predict(X)
    np.testing.assert_allclose(outputs["kind"], standardized(X), atol=1e-5)
    np.testing.assert_allclose(outputs["price"], standardized(X)[:, :1] * PRICE.std() + PRICE.mean(), rtol=1e-5)
    assert model.evaluate((X, y))["price_loss"] == pytest.approx(abs(outputs["price"] - PRICE).mean(), rel=1e-4)


@pytest.mark.parametrize("activation", [nnx.relu, nnx.softplus])
def test_a_module_that_is_never_negative_is_warned_of(activation):
    model = fk.compile(nnx.Sequential(linear(2), activation), loss="mse", prepare=fk.Standardize((X, Y)))
    with pytest.raises(fk.FitWarning, match="never negative"):
        quiet(model, (X, Y)).fit(1)


@pytest.mark.parametrize("levels", [0.9, [0.1, 0.9]])
def test_each_quantile_is_in_the_units_of_its_own_target(levels):
    shape = (2, 2) if isinstance(levels, list) else (2,)
    module = fk.Functional(lambda w, x: jnp.ones((len(x), *shape)) * w["w"], {"w": np.ones(1, "f4")})
    loss = fk.losses.Quantile(levels)
    model = fk.compile(module, loss=loss, prepare=fk.Standardize((X, Y)))
    outputs = model.predict(X)
    np.testing.assert_allclose(outputs[0].T, np.broadcast_to(Y.mean(0) + Y.std(0), shape), rtol=1e-5)
    assert model.evaluate((X, Y))["loss"] == pytest.approx(float(loss(outputs, Y).mean()), rel=1e-4)
