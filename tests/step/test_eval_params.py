"""Scoring and saving other weights than those that train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, blobs, hook, mean_output, quiet, same_bits, weights_of, zeros
from optax import contrib

import fitkit as fk

slow = pytest.mark.slow


def schedule_free(lr):
    return contrib.schedule_free_sgd(lr, b1=0.5)


def level_trainer(optimizer=schedule_free, compiling=None, **options):
    """After n steps of `schedule_free`, z is -n, the evaluation weight is the mean of z so far, and y is halfway."""
    model = fk.compile(Level(), loss=mean_output, optimizer=optimizer, lr=1.0, **compiling or {})
    return quiet(model, zeros(3), zeros(3), batch_size=1, **options)


@pytest.mark.parametrize(
    ("optimizer", "function"),
    [
        (schedule_free, None),
        pytest.param(schedule_free, contrib.schedule_free_eval_params, marks=slow),
        pytest.param(lambda lr: optax.chain(optax.clip(5.0), schedule_free(lr)), None, marks=slow),
        pytest.param(optax.inject_hyperparams(schedule_free), None, marks=slow),
        pytest.param(
            lambda lr: optax.masked(schedule_free(lr), lambda params: jax.tree.map(lambda _: True, params)),
            None,
            marks=slow,
        ),
    ],
)
def test_a_schedule_free_model_is_scored_at_its_evaluation_weights_and_trains_at_the_others(optimizer, function):
    history = level_trainer(optimizer, {"eval_params": function}).fit(2).history
    assert history["val_loss"] == pytest.approx([-2, -3.5])
    assert history.steps["loss"] == pytest.approx([0, -1, -1.75, -2.5, -3.25, -4])


def test_a_function_serves_a_named_optimizer_and_further_fits():
    trainer = level_trainer("sgd", {"eval_params": lambda _, params: jax.tree.map(lambda param: param / 2, params)})
    trainer.fit(1)
    assert trainer.fit(1).history.steps["loss"].tolist() == [-3, -4, -5]
    assert (trainer.model.module.weight[...], trainer.model.config.eval_params) == (-3, "<lambda>")


@slow
def test_a_moving_average_is_that_of_the_evaluation_weights():
    history = level_trainer(compiling={"ema": 0.5}).fit(1).history
    assert history["val_loss"] == pytest.approx([np.average([-1, -1.5, -2], weights=[1, 2, 4])])


def test_an_edit_replaces_the_optimizers_copies_too():
    trainer = level_trainer()
    trainer.fit(1)
    trainer.model.module.weight[...] = 10.0
    history = trainer.fit(1).history
    assert history.steps["loss"][0] == 10
    assert history["val_loss"] == pytest.approx([np.mean([10, 10, 10, 9, 8, 7])])


@slow
def test_early_stopping_restores_the_best_evaluation_weights():
    trainer = level_trainer(compiling={"metrics": ["mae"]})
    trainer.fit_with_early_stopping(5, 1, monitor="val_mae")
    assert trainer.model.module.weight[...] == pytest.approx(-2)


@slow
def test_a_rollback_restores_the_training_weights():
    def fails_once(outputs, _targets):
        return jnp.where((outputs < -3.2) & (outputs > -3.3), jnp.nan, outputs)

    model = fk.compile(Level(), loss=fails_once, optimizer=schedule_free, lr=1.0)
    with pytest.warns(fk.FitWarning, match="weights of step 3"):
        history = quiet(model, zeros(3), batch_size=1).fit(2, callbacks=[fk.Rollback()]).history
    assert history.steps["loss"][3:5] == pytest.approx([-2.5, -2.5])


@slow
@pytest.mark.parametrize("optimizer", [contrib.schedule_free_adamw, lambda lr: optax.lookahead(optax.adam(lr), 4, 0.5)])
def test_a_resumed_fit_is_the_same_bit_for_bit(tmp_path, optimizer):
    def fit(directory, *callbacks):
        model = fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), loss="cross_entropy", optimizer=optimizer, lr=0.1)
        trainer = quiet(model, blobs(24), batch_size=8, directory=tmp_path / directory, if_exists="resume")
        trainer.fit(3, callbacks=callbacks)
        return weights_of(model.module)

    fit("parts", hook(every_steps=5, on_interval=lambda run: run.stop("pause")))
    assert same_bits(fit("parts"), fit("whole"))


def test_evaluation_weights_that_cannot_be_found_are_told():
    with pytest.warns(fk.FitWarning, match='allow="training_weights"'):
        level_trainer(lambda lr: optax.flatten(schedule_free(lr))).fit(1)


def test_a_result_of_another_shape_is_refused():
    trainer = level_trainer("sgd", {"eval_params": lambda _, params: jax.tree.map(jnp.atleast_1d, params)})
    with pytest.raises(TypeError, match=r"has weight of shape \(1,\) where that has weight of shape \(\)"):
        trainer.fit(1)


def test_evaluation_weights_that_are_not_finite_never_reach_the_module():
    trainer = level_trainer("sgd", {"eval_params": lambda _, params: jax.tree.map(jnp.log, params)})
    with pytest.raises(fk.NonFiniteLossError, match="eval_params gives NaN"):
        trainer.fit(1)
    assert trainer.model.module.weight[...] == 0


def test_a_factor_of_the_rate_is_a_lower_rate_for_a_schedule_free_optimizer():
    history = level_trainer(compiling={"lr_scales": {"weight": 0.1}}).fit(2).history
    assert history["val_loss"] == pytest.approx([-0.2, -0.35], rel=1e-5)


@slow
@pytest.mark.parametrize("optimizer", [schedule_free, lambda lr: optax.lookahead(optax.sgd(lr), 2, 0.5)])
def test_a_factor_of_zero_keeps_the_evaluation_weight_too(optimizer):
    assert level_trainer(optimizer, {"lr_scales": {"weight": 0}}).fit(1).history["val_loss"] == [0]
