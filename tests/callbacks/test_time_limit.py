"""Stopping a fit after a time."""

from helpers import (
    level_trainer,
)

import fitkit as fk


def test_a_time_limit_stops_the_fit():
    assert "time limit" in level_trainer().fit(10**6, callbacks=[fk.TimeLimit(0.05)]).stop_reason
