"""Losses that are finite in float64, but too large for float32."""

import jax
import numpy as np
import pytest
from helpers import Level, quiet

import fitkit as fk


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_float64_loss_of_1e40_trains_and_is_recorded(tmp_path, accumulate):
    data = np.zeros(2), np.zeros(2)
    with jax.enable_x64(True):
        model = fk.compile(Level(1e20), loss="mse", optimizer="sgd", lr=0.45, accumulate=accumulate)
        trainer = quiet(model, data, data, directory=tmp_path)
        trainer.fit(3)
    restored = fk.TrainerState.from_json(trainer.state.to_json()).history
    for history in (trainer.history, restored, fk.History.load(tmp_path)):
        assert history.steps["loss"] == pytest.approx([1e40, 1e38, 1e36])
        assert history["val_loss"] == pytest.approx([1e38, 1e36, 1e34])
