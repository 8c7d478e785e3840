"""What a `Trainer` keeps from one fit to the next, and the arguments that it refuses."""

import math

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import Net, blobs, level_trainer, net_trainer, quiet

import fitkit as fk


def test_a_new_trainer_starts_from_zero():
    state = net_trainer().state
    assert (state.epoch, state.step, state.best_valid_loss) == (0, 0, math.inf)


def confidence(outputs, targets):
    return jax.nn.softmax(outputs).max(-1)


@pytest.fixture(scope="module")
def fitted_twice():
    """A trainer and the result of its second fit, which had a new batch size and one more metric."""
    trainer = net_trainer()
    trainer.fit(2)
    trainer.batch_size = 25
    result = trainer.add_metric(confidence).fit(1)
    return trainer, result


def test_counters_carry_on_from_fit_to_fit(fitted_twice):
    trainer, _ = fitted_twice
    assert (trainer.state.epoch, trainer.state.step) == (3, 2 * 7 + 2)
    assert trainer.state.best_valid_loss == min(trainer.history["val_loss"])


def test_a_result_covers_its_own_fit_only(fitted_twice):
    _, result = fitted_twice
    assert result.history.epochs == [3]
    assert (result.stop_reason, result.best_epoch) == (None, 3)


def test_evaluate_repeats_the_last_validation(fitted_twice):
    trainer, result = fitted_twice
    assert trainer.evaluate()["loss"] == result.history["val_loss"][0]


def test_an_added_metric_is_nan_for_earlier_epochs(fitted_twice):
    trainer, _ = fitted_twice
    assert np.isnan(trainer.history["val_confidence"]).tolist() == [True, True, False]


def test_an_added_metric_stays_out_of_the_models_config(fitted_twice):
    trainer, _ = fitted_twice
    assert "confidence" not in trainer.model.config.metrics


def test_an_edit_between_fits_counts():
    trainer = level_trainer(rows=2)
    net = trainer.model.module
    trainer.fit(1)
    net.weight[...] += 100
    trainer.fit(1)
    assert net.weight[...] == 96


def test_an_array_from_before_a_fit_stays_alive():
    trainer = level_trainer(rows=2)
    before = trainer.model.module.weight[...]
    trainer.fit(1)
    trainer.fit(1)
    assert before == 0


def test_a_new_head_between_fits_is_trained():
    trainer = net_trainer()
    trainer.fit(1)
    net = trainer.model.module
    net.head = nnx.Linear(8, 5, rngs=nnx.Rngs(1))
    trainer.fit(1)
    assert np.all(net.head.bias[...] != 0)


@pytest.mark.parametrize("bad", [0, -1, 2.5, True, "3", None, np.nan])
def test_a_count_that_makes_no_sense_is_refused(bad):
    trainer = net_trainer()
    for name, attempt in [
        ("batch_size", lambda: net_trainer(batch_size=bad)),
        ("batch_size", lambda: setattr(trainer, "batch_size", bad)),
        ("epochs", lambda: trainer.fit(bad)),
        ("epochs", lambda: trainer.fit_one_cycle(bad)),
        ("patience", lambda: trainer.fit_with_early_stopping(3, bad)),
    ]:
        with pytest.raises(ValueError, match=name):
            attempt()


@pytest.mark.parametrize("bad", [0, -1e-3, np.nan, np.inf, 1e-60, "0.1", True])
def test_a_learning_rate_that_makes_no_sense_is_refused(bad):
    trainer = net_trainer()
    for attempt in (
        lambda: fk.compile(Net(), loss="mse", lr=bad),
        lambda: trainer.fit(1, lr=bad),
        lambda: trainer.fit_one_cycle(1, bad),
    ):
        with pytest.raises(ValueError, match="lr is"):
            attempt()


def test_a_generator_is_refused_with_the_fix():
    with pytest.raises(fk.DataError, match=r"only once.*fk\.Dataset"):
        quiet(fk.compile(Net(), loss="mse"), (batch for batch in [blobs()]))


def test_drop_last_that_leaves_no_step_is_refused():
    with pytest.raises(fk.DataError, match="leaves no step"):
        net_trainer(batch_size=64, drop_last=True)


def test_a_metric_whose_name_is_taken_is_refused():
    with pytest.raises(ValueError, match="is taken"):
        net_trainer().add_metric("accuracy")


def test_a_module_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match=r"fk\.compile"):
        fk.Trainer(Net(), blobs())
