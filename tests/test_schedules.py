"""Learning rate schedules: the built-in ones, and users' functions."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import level_trainer

from fitkit.schedules import OneCycle
from fitkit.tracing.host_eval import vectorize


def test_one_cycle_applies_the_documented_learning_rates():
    trainer = level_trainer(rows=25)
    rates = trainer.fit_one_cycle(4, 1.0).history.steps["lr"]
    assert rates[[0, 10, 25, 50, 99]] == pytest.approx([0.04, 0.371672, 1, 0.750003, 0.000448581], rel=1e-5)
    assert trainer.model.module.weight[...] == pytest.approx(-rates.sum())


def test_a_schedule_lasts_for_one_fit():
    trainer = level_trainer(rows=25)
    rates = trainer.fit_one_cycle(4, 1.0).history.steps["lr"]
    assert np.array_equal(trainer.fit_one_cycle(4, 1.0).history.steps["lr"], rates)
    assert trainer.fit(1).history["lr"] == [1.0]


@pytest.mark.parametrize("pct_start", [0, 0.25, 1])
def test_one_cycle_stays_within_its_bounds_for_any_length(pct_start):
    for steps in [*range(1, 40), 10**6]:
        rates, momenta = OneCycle.checked(steps, 1e-3, pct_start, 25, 1e5, (0.95, 0.85, 0.95)).values(np.arange(steps))
        assert np.all((rates.astype(np.float32) > 0) & (rates <= 1.000001e-3))
        assert np.all((momenta > 0.8499) & (momenta < 0.9501))


@pytest.mark.parametrize(
    "schedule",
    [
        optax.constant_schedule(0.1),
        optax.warmup_cosine_decay_schedule(0, 0.1, 10, 40),
        optax.exponential_decay(0.1, 7, 0.5, staircase=True),
        optax.piecewise_constant_schedule(0.1, {10: 0.1, 20: 0.5}),
        optax.polynomial_schedule(0.1, 0.01, 2, 30),
        optax.cosine_onecycle_schedule(50, 0.1),
        lambda step: 0.1 * 0.5 ** (step // 7) + step % 3,
        lambda step: 0.1 if step < 5 else 0.01,
        lambda step: jnp.array([0.1, 0.2])[step % 2],
        lambda step: 0.1 / (1 + (1000 * step) ** 3 / 1e12),
        lambda step: jnp.minimum(0.05, 0.1 / (1 + (1000 * step) ** 3 / 1e12)),
        lambda step: 10 ** -(step // 20),
        lambda step: 0.1 ** ((step > 10) + (step > 20)),
        lambda step: 1 - step * 10**10 / 10**12,
    ],
)
def test_any_schedule_gives_the_values_that_it_gives_when_called(schedule):
    expected = [float(schedule(step)) for step in range(50)]
    np.testing.assert_allclose(vectorize(schedule)(np.arange(50)), expected, rtol=1e-5, atol=1e-8)


def test_a_schedule_that_goes_wrong_later_is_refused_before_step_one():
    trainer = level_trainer()
    with pytest.raises(ValueError, match=r"-1\.0 for the step count 7"):
        trainer.fit(2, lr=lambda step: 6.0 - step)
    assert trainer.state.step == 0
