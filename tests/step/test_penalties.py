"""`penalties=`, and scalars among a model's outputs."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, linen, nnx
from helpers import Level, Net, blobs, mean_output, quiet, warnings_before_step_1, zeros

import fitkit as fk

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")

X = np.arange(1, 7, dtype=np.float32)[:, None] / 6


def square(module, batch):
    return module.weight[...] ** 2


def test_a_penalty_is_minimised_and_reported_by_step_and_by_epoch():
    model = fk.compile(Level(1.0), loss=mean_output, penalties={"square": square}, optimizer="sgd", lr=0.25)
    history = quiet(model, zeros(4), zeros(3), batch_size=2).fit(1).history
    # The weight goes 1, 0.25, -0.125, since the gradient is 1 + 2 * weight.
    assert history.steps["square"].tolist() == [1, 0.0625]
    assert history.steps["loss"].tolist() == [2, 0.3125]
    assert history["square"] == [0.53125]
    assert (history["val_square"], history["val_loss"]) == ([0.125**2], [0.125**2 - 0.125])


def test_metrics_and_row_losses_stay_as_they_are_without_it():
    net = Net()
    plain = fk.compile(net, loss="cross_entropy")
    penalised = fk.compile(net, loss="cross_entropy", penalties={"logits": lambda m, b: (b.outputs**2).mean()})
    data = blobs(10)
    size = np.mean(plain.predict(data[0]) ** 2)
    expected = {**plain.evaluate(data), "logits": size}
    expected["loss"] += size
    assert dict(penalised.evaluate(data, batch_size=4)) == pytest.approx(expected)
    np.testing.assert_array_equal(penalised.get_preds(data).losses, plain.get_preds(data).losses)


def test_a_penalty_counts_beside_several_losses_and_once_under_accumulation():
    model = fk.compile(
        Level(1.0),
        forward=lambda module, x, train: {"a": module(x), "b": 2 * module(x)},
        loss={"a": mean_output, "b": mean_output},
        penalties={"square": square},
        optimizer="sgd",
        lr=0.1,
        accumulate=3,
    )
    history = quiet(model, zeros(5), batch_size=2).fit(1).history
    assert [history[key] for key in ("loss", "a_loss", "square")] == [[4], [1], [1]]
    assert model.module.weight[...] == pytest.approx(0.5)


class Sower(nnx.Module):
    def __init__(self, **options):
        self.weight = nnx.Param(jnp.ones(()))
        self.options = nnx.static(tuple(options.items()))

    def __call__(self, x):
        for factor in (1, 2):
            self.sow(nnx.Intermediate, "balance", factor * jnp.abs(self.weight[...]), **dict(self.options))
        return x * self.weight[...]


class LinenSower(linen.Module):
    options: tuple = ()

    @linen.compact
    def __call__(self, x):
        weight = self.param("weight", lambda _: jnp.ones(()))
        for factor in (1, 2):
            self.sow("losses", "balance", factor * weight, **dict(self.options))
        return x * weight


def called_before(module):
    module(X)
    return module


ADDING = {"reduce_fn": jnp.add, "init_fn": lambda: jnp.zeros(())}


@pytest.mark.parametrize(
    "build",
    [
        lambda: called_before(Sower()),
        lambda: called_before(Sower(**ADDING)),
        LinenSower,
        lambda: LinenSower(tuple(ADDING.items())),
    ],
)
def test_sown_has_the_values_of_this_batch_alone(build):
    penalties = {"balance": lambda module, batch: sum(batch.sown["balance"])}
    model = fk.compile(build(), loss=lambda out, y: 0 * out, penalties=penalties, optimizer="sgd", lr=0.1)
    history = quiet(model, (X, X), (X, X)).fit(2).history
    assert history["balance"] == pytest.approx([3, 2.1])
    assert history["val_balance"] == pytest.approx([2.1, 1.2])


def test_a_linen_layer_that_only_a_penalty_uses_is_told_how_to_get_its_variables():
    class Coder(linen.Module):
        def setup(self):
            self.encoder, self.decoder = linen.Dense(1), linen.Dense(1)

        def __call__(self, x):
            return self.encoder(x)

        def decode(self, code):
            return self.decoder(code)

    model = fk.compile(Coder(), loss="mse", penalties={"decoded": lambda m, b: m.decode(b.outputs).mean()})
    with pytest.raises(errors.ScopeParamNotFoundError, match="pass variables= to"):
        warnings_before_step_1(model, (X, X))


def test_sowing_gives_no_warning_from_flax_and_leaves_the_warning_filters_alone():
    penalties = {"balance": lambda module, batch: sum(batch.sown["balance"])}
    model = fk.compile(Sower(), loss=lambda out, y: 0 * out, penalties=penalties, optimizer="sgd", lr=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sow")
        before = list(warnings.filters)
        quiet(model, (X, X), (X, X)).fit(1)
        assert warnings.filters == before


def test_a_sown_loss_that_no_penalty_takes_is_told_with_the_penalty_to_write():
    (warning,) = warnings_before_step_1(fk.compile(Sower(), loss="mse", penalties={"square": square}), (X, X))
    assert 'sum(batch.sown["balance"])' in warning


@pytest.mark.parametrize(
    ("penalties", "message"),
    [
        ({"rows": lambda m, b: b.outputs}, r"'rows' returned shape \(6, 1\), but it must return a scalar"),
        ({"none": lambda m, b: None}, "returned a NoneType"),
        ({"typo": lambda m, b: sum(b.sown["balanse"])}, "the module has sown 'balance'"),
        ({"loss": square}, "'loss' is taken"),
        ({"mae": square}, "'mae' is taken"),
        ([square], "a dict of functions by name"),
        ({"l2": 0.01}, r"must be a function \(module, batch\)"),
    ],
)
def test_a_mistaken_penalty_is_refused_before_step_1(penalties, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        warnings_before_step_1(fk.compile(Sower(), loss="mse", metrics="mae", penalties=penalties), (X, X))


@pytest.mark.parametrize(
    ("penalty", "finding"),
    [
        (lambda m, b: jnp.log(m.weight[...]), "so the penalty 'bad' itself made it"),
        (lambda m, b: jnp.sqrt(m.weight[...] ** 2), "that of weight. The penalty 'bad' gives it"),
    ],
)
def test_a_nan_is_traced_to_the_penalty(penalty, finding):
    model = fk.compile(Level(), loss=mean_output, penalties={"square": square, "bad": penalty})
    with pytest.raises(fk.NonFiniteLossError, match=finding):
        quiet(model, zeros(2)).fit(2)


def with_a_scalar(module, x, train):
    return module.weight[...] ** 2, module(x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, y: outputs[1] + outputs[0],
        lambda outputs, y: outputs[1].mean() + outputs[0],
        (mean_output, mean_output),
    ],
)
def test_outputs_may_include_a_scalar(loss):
    model = fk.compile(Level(1.0), loss=loss, forward=with_a_scalar, optimizer="sgd", lr=1.0)
    assert quiet(model, zeros(3)).fit(1).history["loss"] == [2]
    assert [output.tolist() for output in model.predict(np.zeros(3))] == [[4] * 3, [-2] * 3]
    assert model.get_preds(zeros(3)).losses.tolist() == [2] * 3
