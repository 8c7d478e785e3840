"""Schedules and optimizers that do not follow the course which the user had in mind."""

import numpy as np
import optax
import pytest
from helpers import Level, level_trainer, mean_output, quiet, zeros

import fitkit as fk
from fitkit.base.warner import Warner
from fitkit.loop.schedule_checks import ScheduleUse, warn_of_schedule
from fitkit.schedules import resolve_schedule
from fitkit.step.optimizers.direction import trial_updates
from fitkit.step.optimizers.optimizer import DEFAULT_LR, resolve_optimizer


def check(function, fits=1):
    """Check the schedule of a fit with 10 epochs of 20 steps."""
    warn_of_schedule(resolve_schedule(function, 200), ScheduleUse(function, fits), 10, 200, Warner())


@pytest.mark.parametrize(
    ("function", "fits", "message"),
    [
        (lambda epoch: 0.1 * 0.99**epoch, 1, "named for epochs.*step // 20"),
        (optax.cosine_decay_schedule(0.1, 10), 1, "falls to 0.*the length 200"),
        (optax.cosine_decay_schedule(0.1, 2000), 3, "never gets past step 200"),
    ],
)
def test_a_schedule_of_the_wrong_length_is_told(function, fits, message):
    with pytest.warns(fk.FitWarning, match=message):
        check(function, fits)


def test_a_schedule_that_fits_may_serve_many_fits():
    check(optax.cosine_decay_schedule(0.1, 200), fits=5)
    check(lambda step: 0.1 * (1 - step / 200), fits=5)
    check(lambda step: 0.1 / (1 + step % 100), fits=5)
    check(lambda step: 0.0, fits=5)


def test_a_schedule_in_the_manner_of_keras_is_refused_with_advice():
    with pytest.raises(TypeError, match=r"takes \(epoch, lr\).*step alone"):
        level_trainer().fit(1, lr=lambda epoch, lr: lr / 2)


def trainer_with(optimizer):
    return quiet(fk.compile(Level(), loss=mean_output, optimizer=optimizer), zeros(4), batch_size=1)


def test_an_optimizer_that_goes_uphill_is_told():
    with pytest.raises(fk.FitWarning, match="raise the loss"):
        trainer_with(optax.scale_by_adam()).fit(1)


def test_a_further_fit_after_the_end_of_a_built_in_schedule_is_told():
    trainer = trainer_with(optax.sgd(optax.linear_schedule(1.0, 0.0, 4)))
    trainer.fit(1)
    with pytest.raises(fk.FitWarning, match=r"inside the optimizer is at 0.*has counted 4"):
        trainer.fit(1)


def test_an_optimizer_is_tried_at_each_count_of_its_schedule():
    chain = optax.chain(optax.clip_by_global_norm(0.5), optax.scale_by_schedule(lambda count: count))
    optimizer = resolve_optimizer(chain, DEFAULT_LR, None, None, Warner())
    assert trial_updates(optimizer, np.arange(3)).tolist() == [0, 0.5, 1]
