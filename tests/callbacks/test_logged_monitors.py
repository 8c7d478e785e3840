"""Early stopping, plateaus and the best checkpoint, when they monitor a value of `run.log`."""

import itertools

import pytest
from helpers import Level, hook, level_trainer, mean_output, quiet, zeros

import fitkit as fk


def scoring(where, every_steps=None, peak=8):
    """Logs a score that is highest after step `peak`."""

    def log(run, *arguments):
        if where != "on_split_end" or arguments[0] == "valid":
            run.log(bleu=-abs(run.step - peak))

    callback = hook(every_steps, **{where: log})
    callback.logs = {"bleu": "max"}
    return callback


def weight_of(model):
    return float(model.module.weight[...])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("where", ["on_interval", "on_split_end", "on_validation", "on_epoch_end"])
@pytest.mark.parametrize("length", [{"epochs": 10}, {"steps": 40}])
def test_early_stopping_restores_the_weights_of_the_best_value(where, order, length):
    callbacks = [scoring(where, 4 if where == "on_interval" else None), fk.EarlyStopping(2, monitor="bleu")][::order]
    trainer = level_trainer(valid=zeros(1))
    result = trainer.fit(**length, callbacks=callbacks)
    assert (result.best_step, result.best_epoch, trainer.state.step) == (8, 2, 16)
    assert weight_of(trainer.model) == -8


def test_a_stale_value_uses_up_no_patience():
    trainer = level_trainer(valid=zeros(1), validate_every_steps=2)
    result = trainer.fit(steps=60, callbacks=[scoring("on_interval", 10), fk.EarlyStopping(2, monitor="bleu")])
    assert (result.best_step, trainer.state.step) == (10, 30)
    assert max(result.history.validations) == 30


def test_an_endless_stream_needs_no_validation_for_a_logged_monitor():
    model = fk.compile(Level(), loss=mean_output, optimizer="sgd", lr=1.0)
    trainer = quiet(model, fk.Stream(lambda: itertools.repeat(zeros(1))), batch_size=1)
    result = trainer.fit(steps=12, callbacks=[scoring("on_interval", 4), fk.EarlyStopping(monitor="bleu")])
    assert (result.best_step, weight_of(model)) == (8, -8)


def test_a_plateau_goes_by_each_value():
    callbacks = [fk.ReduceLROnPlateau(0.5, 2, monitor="bleu"), scoring("on_interval", 3, peak=3)]
    assert level_trainer().fit(3, callbacks=callbacks).history.steps["lr"].tolist() == [1] * 9 + [0.5] * 3


@pytest.mark.parametrize("length", [{"epochs": 4}, {"steps": 16}])
def test_the_best_checkpoint_is_that_of_the_best_value(tmp_path, length):
    callbacks = [fk.Checkpoint(monitor="bleu"), scoring("on_interval", 3, peak=6)]
    level_trainer(valid=zeros(1), directory=tmp_path).fit(**length, callbacks=callbacks)
    model = fk.compile(Level(), loss=mean_output)
    model.load(tmp_path, which="best")
    assert weight_of(model) == -6


def test_a_resumed_fit_stops_where_an_unbroken_one_does(tmp_path):
    def fit(*more):
        callbacks = [scoring("on_interval", 3), fk.EarlyStopping(3, monitor="bleu"), fk.Checkpoint(1), *more]
        return level_trainer(directory=tmp_path, if_exists="resume").fit(10, callbacks=callbacks)

    with pytest.raises(ZeroDivisionError):
        fit(hook(13, on_interval=lambda run: 1 / 0))
    result = fit()
    assert result.best_step == 9
    assert [step for step, _ in result.history.logged["bleu"]] == [3, 6, 9, 12, 15, 18]


def test_an_undeclared_monitor_is_refused_with_the_declaration():
    with pytest.raises(ValueError, match=r"declare it .* logs = .'bleu'"):
        level_trainer().fit(1, callbacks=[fk.EarlyStopping(monitor="bleu")])


def test_a_monitor_cannot_be_logged_while_steps_run():
    with pytest.raises(ValueError, match="logged in on_steps"):
        level_trainer().fit(1, callbacks=[scoring("on_steps"), fk.EarlyStopping(monitor="bleu")])


def test_a_monitor_that_is_never_logged_gives_a_warning():
    with pytest.warns(fk.FitWarning, match="no callback has logged it"):
        level_trainer().fit(1, callbacks=[scoring("on_interval", 100), fk.EarlyStopping(monitor="bleu")])
