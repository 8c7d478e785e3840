"""Resuming a fit that uses every option at once."""

import numpy as np
import pytest
from helpers import Net, blobs, hook, quiet, same_bits, weights_of

import fitkit as fk

X, Y = blobs(50)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "stop_at"), [("bfloat16", 3), ("float16", 6)])
def test_everything_at_once_resumes_bit_for_bit(precision, stop_at, tmp_path):
    def fit(directory, *more):
        options = {
            "precision": precision,
            "accumulate": 2,
            "ema": 0.7,
            "augment": [fk.augment.noise(), fk.augment.mixup()],
        }
        model = fk.compile(Net(0.2), loss="cross_entropy", lr=0.05, **options)
        often = {"validate_every": 2, "validate_every_steps": 3, "track_grad_norm": True}
        trainer = quiet(model, (X, Y), (X, Y), batch_size=8, directory=directory, if_exists="resume", **often)
        callbacks = [
            fk.ReduceLROnPlateau(0.5, 1, monitor="loss", min_delta=9),
            fk.RecalibrateBatchNorm(),
            fk.Rollback(),
        ]
        trainer.fine_tune(4, "head", callbacks=[*callbacks, fk.EarlyStopping(), *more])
        return trainer

    unbroken = fit(tmp_path / "a")
    assert fit(tmp_path / "b", hook(stop_at, on_interval=lambda run: run.stop())).state.step == stop_at
    resumed = fit(tmp_path / "b")
    assert resumed.history == unbroken.history == fk.History.load(tmp_path / "b")
    assert same_bits(weights_of(resumed.model.module), weights_of(unbroken.model.module))
    assert list(resumed.history.validations) == list(range(3, 21, 3))
    assert np.isnan(resumed.history["val_loss"]).tolist() == [False, False, True, False, False]
    assert fk.TrainerState.from_json(resumed.state.to_json()).history == resumed.history
    assert fk.Config.from_json(resumed.model.config.to_json()) == resumed.model.config
