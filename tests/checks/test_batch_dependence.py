"""Losses, metrics and models whose rows depend on each other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Identity, quiet, warnings_before_step_1
from scipy.special import log_softmax, softmax

import fitkit as fk

X, Y = np.random.default_rng(0).normal(size=(2, 16, 3)).astype(np.float32)


def info_nce(outputs, targets):
    return optax.softmax_cross_entropy_with_integer_labels(outputs @ targets.T, jnp.arange(len(outputs))).mean()


def mean_error(outputs, targets):
    return abs(outputs - targets).mean()


def summed_error(outputs, targets):
    return abs(outputs - targets).sum()


def masked_error(outputs, targets):
    return (abs(outputs - targets) * (targets > 0)).sum() / (targets > 0).sum()


def root_error(outputs, targets):
    return jnp.sqrt(((outputs - targets) ** 2).mean())


def retrieved(outputs, targets):
    return (outputs @ targets.T).argmax(1) == jnp.arange(len(outputs))


class OverTheBatch(Identity):
    def __call__(self, x):
        return jax.nn.softmax(super().__call__(x), axis=0)


def test_a_contrastive_loss_is_silent_at_one_batch_size_and_warns_once_at_a_second():
    model = fk.compile(Identity(), loss=info_nce, metrics=[retrieved])
    trainer = quiet(model, (X, Y), (X, Y), batch_size=8)
    trainer.fit(1)
    assert trainer.evaluate() == model.evaluate((X, Y), batch_size=8)
    with pytest.warns(fk.FitWarning, match=r"batch size matters.*batch_size=256.*batch_size=8"):
        scores = model.evaluate((X, Y))
    assert scores["loss"] == pytest.approx(-np.diag(log_softmax(X @ Y.T, 1)).mean(), 1e-5)
    assert model.evaluate((X, Y)) == scores


def test_a_model_that_returns_the_logits_of_all_pairs_is_contrastive_too():
    def matching(logits, _):
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()

    model = fk.compile(Identity(), loss=matching, forward=lambda module, x, train: module(x) @ x.T)
    assert model.get_preds((X, Y)).losses is None
    model.evaluate((X, Y))
    with pytest.raises(fk.FitWarning, match="batch size matters"):
        model.evaluate((X, Y), batch_size=8)


def test_predictions_score_a_function_of_all_rows_on_all_rows_at_once():
    errors = np.repeat([[0], [2]], 1 << 20, axis=1).astype(np.float32).ravel()
    predictions = fk.Predictions(errors, targets=np.zeros_like(errors), task="regression")
    assert predictions.score(root_error) == pytest.approx(np.sqrt(2))


def test_a_default_batch_size_that_cuts_the_set_is_told():
    model = fk.compile(Identity(), loss=info_nce)
    with pytest.raises(fk.FitWarning, match="256 rows, the default"):
        model.evaluate((np.tile(X, (32, 1)), np.tile(Y, (32, 1))))


@pytest.mark.parametrize(
    ("loss", "words"), [(info_nce, "depend on each other"), (summed_error, "a sum"), (masked_error, "masked mean")]
)
def test_accumulation_is_told_that_the_batch_size_matters(loss, words):
    with pytest.raises(fk.FitWarning, match=f"{words}.*accumulate=4.*4 rows.*batch_dependence"):
        quiet(fk.compile(Identity(), loss=loss, accumulate=4), (X, Y), batch_size=4).fit(1)


def test_a_plain_mean_is_silent_under_accumulation_and_at_any_batch_size():
    model = fk.compile(Identity(), loss=mean_error, metrics=[mean_error], accumulate=2)
    quiet(model, (X, Y), batch_size=8).fit(1)
    assert model.evaluate((X, Y))["mean_error"] == pytest.approx(abs(X - Y).mean())


def test_a_metric_that_is_averaged_over_batches_is_told_unless_there_is_one_batch():
    model = fk.compile(Identity(), loss="mse", metrics=[root_error])
    assert model.evaluate((X, Y))["root_error"] == pytest.approx(np.sqrt(((X - Y) ** 2).mean()))
    with pytest.raises(fk.FitWarning, match=r"'root_error'.*whole set.*from_numpy"):
        model.evaluate((X, Y), batch_size=8)


def test_a_recurrent_layer_that_runs_along_the_rows_is_told():
    recurrent = nnx.RNN(nnx.GRUCell(X.shape[1], X.shape[1], rngs=nnx.Rngs(0)))
    (message,) = warnings_before_step_1(fk.compile(recurrent, loss="mse"), (X, Y))
    assert message.startswith("A recurrent layer of the model runs along the rows")


def test_a_loop_over_the_rows_that_carries_nothing_is_not_warned_of():
    def running_sum(row):
        return jax.lax.scan(lambda total, value: (total + value,) * 2, 0.0, row)[1]

    module = nnx.Sequential(Identity(), lambda x: jax.lax.map(running_sum, x))
    assert warnings_before_step_1(fk.compile(module, loss="mse"), (X, Y)) == []


def test_a_root_of_a_mean_gives_each_rows_own_root():
    losses = fk.compile(Identity(), loss=root_error).get_preds((X, Y)).losses
    np.testing.assert_allclose(losses, np.sqrt(((X - Y) ** 2).mean(1)), rtol=1e-5)


@pytest.mark.parametrize("loss", [info_nce, lambda o, t: o.reshape(2, -1).var(0).mean()])
def test_a_loss_of_the_whole_batch_gives_no_row_losses(loss):
    predictions = fk.compile(Identity(), loss=loss).get_preds((X, Y))
    assert predictions.losses is None
    with pytest.raises(fk.DataError, match="only for a batch"):
        predictions.top_losses()


@pytest.mark.parametrize(("loss", "reduce"), [(mean_error, np.mean), (summed_error, np.sum)])
def test_a_mean_or_a_sum_gives_each_rows_own_loss(loss, reduce):
    losses = fk.compile(Identity(), loss=loss).get_preds((X, Y)).losses
    np.testing.assert_allclose(losses, reduce(abs(X - Y), axis=1), 1e-5)


def test_the_row_losses_of_a_masked_mean_count_by_their_masks():
    assert not (Y > 0).any(1).all()
    predictions = fk.compile(Identity(), loss=masked_error).get_preds((X, Y), batch_size=8)
    assert predictions.score("loss") == pytest.approx(abs(X - Y)[Y > 0].mean(), 1e-5)


def test_one_output_without_row_losses_leaves_the_others_theirs():
    model = fk.compile(Identity(), loss=(info_nce, "mae"), forward=lambda module, x, train: (module(x), x))
    predictions = model.get_preds((X, (Y, Y)))
    assert predictions.losses is None
    assert predictions.output(1).score("loss") == pytest.approx(abs(X - Y).mean())


@pytest.mark.parametrize("run", [lambda model: model.predict(X), lambda model: model.evaluate((X, Y))])
def test_a_softmax_over_the_batch_is_told(run):
    with pytest.raises(fk.FitWarning, match=r"depends on the other rows.*axis 0"):
        run(fk.compile(OverTheBatch(), loss="mse"))


def test_a_model_that_mixes_rows_on_purpose_predicts_without_padding():
    model = fk.compile(OverTheBatch(), loss="mse", allow="batch_dependence")
    expected = np.concatenate([softmax(X[:8], 0), softmax(X[8:11], 0)])
    np.testing.assert_allclose(model.predict(X[:11], batch_size=8), expected, 1e-5)
