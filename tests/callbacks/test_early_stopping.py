"""Stopping a fit when a score stops improving, and going back to its best epoch."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import hook, level_trainer, mean_output, quiet, zeros

import fitkit as fk


class Scripted(nnx.Module):
    """With one step an epoch, its validation loss follows the script."""

    def __init__(self, script):
        self.script = nnx.Variable(jnp.array([0, *script, *[0] * (8 - len(script))], float))
        self.weight, self.epoch = nnx.Param(jnp.zeros(())), nnx.BatchStat(jnp.zeros((), int))

    def __call__(self, x, train):
        self.epoch[...] += train
        return x + (self.weight[...] if train else self.script[self.epoch[...]])


def scripted(script, **options):
    return quiet(fk.compile(Scripted(script), loss=mean_output, optimizer="sgd", lr=1.0, **options), zeros(2), zeros(2))


class Case(NamedTuple):
    script: list[float]
    patience: int
    epochs_run: int
    best_epoch: int


CASES = [
    Case([5, 4, 4.5, 4.2, 3], patience=2, epochs_run=4, best_epoch=2),
    Case([4, 4, 4, 4], patience=2, epochs_run=3, best_epoch=1),
    Case([3, 1, 2], patience=5, epochs_run=3, best_epoch=2),
    Case([1, 0.9995, 0.9991, 0.5], patience=2, epochs_run=3, best_epoch=3),
]


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    case = request.param
    trainer = scripted(case.script)
    result = trainer.fit_with_early_stopping(len(case.script), case.patience)
    return case, trainer, result


def test_it_stops_on_time(fitted):
    case, _, result = fitted
    assert len(result.history["loss"]) == case.epochs_run
    assert (result.stop_reason is None) == (case.epochs_run == len(case.script))


def test_it_restores_the_best_epoch(fitted):
    case, trainer, result = fitted
    net = trainer.model.module
    assert result.best_epoch == case.best_epoch
    assert (net.weight[...], net.epoch[...]) == (-case.best_epoch, case.best_epoch)
    assert trainer.evaluate()["loss"] == pytest.approx(case.script[case.best_epoch - 1])


@pytest.fixture(scope="module")
def fit_with_nans():
    with pytest.warns(fk.FitWarning, match="loss on 'valid' is nan") as caught:
        result = scripted([np.nan, 2, np.nan, np.nan, 1]).fit_with_early_stopping(5, 2)
    return result, caught


def test_a_nan_is_never_the_best(fit_with_nans):
    result, _ = fit_with_nans
    assert (result.best_epoch, result.history.epochs[-1]) == (2, 4)


def test_several_nans_give_one_warning(fit_with_nans):
    _, warnings = fit_with_nans
    assert len(warnings) == 1


def test_its_state_survives_a_crash(tmp_path):
    def fit(*callbacks):
        model = scripted([1, 0.5, 0.6, 0.7, 0.8, 0.9]).model
        trainer = quiet(model, zeros(2), zeros(2), directory=tmp_path, if_exists="resume")
        return model.module, trainer.fit_with_early_stopping(
            6, 3, callbacks=[fk.Checkpoint(every_epochs=1), *callbacks]
        )

    with pytest.raises(ZeroDivisionError):
        fit(hook(4, on_interval=lambda run: 1 / 0))
    net, result = fit()
    assert (result.history.epochs, result.best_epoch, net.weight[...]) == ([1, 2, 3, 4, 5], 2, -2)
    assert len((tmp_path / "epochs.csv").read_text().splitlines()) == 1 + 5


def test_without_restore_best_the_last_weights_stay():
    trainer = scripted([3, 1, 2])
    assert trainer.fit_with_early_stopping(3, restore_best=False).best_epoch == 2
    assert trainer.model.module.weight[...] == -3


def test_a_used_callback_starts_afresh():
    stopper = fk.EarlyStopping(2)
    assert scripted([1, 2, 3, 4]).fit(4, callbacks=[stopper]).best_epoch == 1
    result = scripted([9, 8, 7, 6]).fit(4, callbacks=[stopper])
    assert (result.best_epoch, result.stop_reason) == (4, None)


def test_a_metric_needs_a_direction():
    trainer = scripted([0.5, 0.6, 0.7, 0.8], metrics=[mean_output])
    with pytest.raises(ValueError, match="direction"):
        trainer.fit_with_early_stopping(4, 2, monitor="val_mean_output")
    assert trainer.fit(4, callbacks=[fk.EarlyStopping(2, monitor="val_mean_output", mode="max")]).best_epoch == 4


def test_a_bad_monitor_is_refused_before_step_one():
    for trainer, message in ((scripted([1]), "nearest first: 'val_loss'"), (level_trainer(), "validation set")):
        with pytest.raises(ValueError, match=message):
            trainer.fit_with_early_stopping(3, monitor="val_los")
        assert trainer.state.step == 0


def test_a_score_that_improves_but_is_smaller_than_the_default_min_delta_is_told():
    with pytest.warns(fk.FitWarning, match="went from 0.0008 to 0.0002.*smaller min_delta"):
        scripted([8e-4, 4e-4, 2e-4, 1e-4]).fit_with_early_stopping(4, patience=2)
