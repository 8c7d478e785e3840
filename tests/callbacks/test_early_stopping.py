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


@pytest.mark.parametrize(
    ("script", "patience", "ran", "best"),
    [
        ([5, 4, 4.5, 4.2, 3], 2, 4, 2),
        ([4, 4, 4, 4], 2, 3, 1),
        ([3, 1, 2], 5, 3, 2),
        ([1, 0.9995, 0.9991, 0.5], 2, 3, 3),
    ],
)
def test_it_stops_on_time_and_restores_the_best_epoch(script, patience, ran, best):
    trainer = scripted(script)
    result = trainer.fit_with_early_stopping(len(script), patience)
    net = trainer.model.module
    assert (len(result.history["loss"]), result.best_epoch) == (ran, best)
    assert (result.stop_reason is None) == (ran == len(script))
    assert (net.weight[...], net.epoch[...]) == (-best, best)
    assert trainer.evaluate()["loss"] == pytest.approx(script[best - 1])


def test_a_nan_is_never_the_best_and_gives_one_warning():
    with pytest.warns(fk.FitWarning, match="loss on 'valid' is nan") as caught:
        result = scripted([np.nan, 2, np.nan, np.nan, 1]).fit_with_early_stopping(5, 2)
    assert (result.best_epoch, result.history.epochs[-1], len(caught)) == (2, 4, 1)


def test_patience_and_the_best_weights_survive_a_crash(tmp_path):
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
