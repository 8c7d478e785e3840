"""Schedules that take their length from the fit."""

import pytest
from helpers import (
    level_trainer,
)

import fitkit as fk


def test_schedules_are_sized_to_the_fit():
    def rates(schedule):
        return level_trainer(6).fit(1, lr=schedule).history.steps["lr"].tolist()

    assert rates(fk.schedules.flat_cosine(1, pct_start=0.5)) == pytest.approx([1, 1, 1, 1, 0.75, 0.25])
    assert rates(fk.schedules.warm_restarts(1, 2, growth=2)) == pytest.approx(
        [1, 0.5, 1, 0.853553, 0.5, 0.146447], 1e-5
    )
