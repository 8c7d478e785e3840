"""`run.log`: a callback's own numbers and text."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hook, level_trainer, logs_of, zeros

import fitkit as fk


def logging_everywhere():
    """Logs in every hook whose calls do not depend on the clock, several times at some steps."""
    names = ["on_fit_begin", "on_epoch_begin", "on_split_begin", "on_interval", "on_split_end", "on_epoch_end"]
    hooks = {name: lambda run, *_, name=name: run.log(where=name, number=run.step) for name in [*names, "on_fit_end"]}
    return hook(3, **hooks)


def crash_at(step):
    def crash(run):
        if run.step == step:
            raise RuntimeError("crash")

    return hook(1, on_interval=crash)


def test_numbers_and_text_reach_both_histories_and_the_log(tmp_path):
    def log(run):
        run.log(a=jnp.float32(run.step), b=np.array(0.5), c=jnp.bfloat16(2), text="nan", undefined=np.nan)

    trainer = level_trainer(directory=tmp_path, callbacks=[hook(3, on_interval=log)])
    trainer.fit(1)
    logged = trainer.fit(2).history.logged
    assert logged["a"] == [(6, 6), (9, 9), (12, 12)]
    assert [logged[name][0] for name in ("b", "c", "text")] == [(6, 0.5), (6, 2), (6, "nan")]
    assert trainer.state.history.logged["a"][0] == (3, 3)
    assert fk.History.load(tmp_path) == trainer.state.history
    assert fk.TrainerState.from_json(trainer.state.to_json()) == trainer.state


def test_a_value_is_in_the_runs_history_at_once():
    def log(run, steps):
        run.log(last=steps.loss[-1])
        assert run.history.logged["last"][-1] == (run.step, 1 - run.step)

    assert level_trainer().fit(1, callbacks=[hook(on_steps=log)]).history.logged["last"][-1] == (4, -3)


def test_an_evaluation_logs_to_the_trainers_history(tmp_path):
    callback = hook(on_evaluate_end=lambda run, result: run.log(note="scored"))
    trainer = level_trainer(valid=zeros(1), directory=tmp_path, callbacks=[callback])
    trainer.fit(1)
    trainer.evaluate()
    assert trainer.state.history.logged == fk.History.load(tmp_path).logged == {"note": [(4, "scored")]}


@pytest.mark.parametrize("step", [3, 5, 10])
def test_a_resume_loses_and_doubles_no_value(tmp_path, step):
    def script(name, *callbacks):
        callbacks = [logging_everywhere(), fk.Checkpoint(2, every_epochs=1), *callbacks]
        trainer = level_trainer(valid=zeros(1), directory=tmp_path / name, if_exists="resume", callbacks=callbacks)
        return trainer.fit(1).history, trainer.fit(2).history, trainer.state.history

    whole = script("whole")
    with pytest.raises(RuntimeError, match="crash"):
        script("cut", crash_at(step))
    assert script("cut") == whole
    assert script("cut") == whole
    assert logs_of(tmp_path / "cut") == logs_of(tmp_path / "whole")


def test_a_stop_within_a_validation_leaves_the_same_log_after_a_resume(tmp_path):
    def fit(name, *more):
        options = {"valid": zeros(1), "validate_every_steps": 3, "directory": tmp_path / name, "if_exists": "resume"}
        return level_trainer(**options).fit(1, callbacks=[logging_everywhere(), *more]).history

    stopped = fit("cut", hook(3, on_interval=lambda run: run.stop()))
    assert fk.History.load(tmp_path / "cut") == stopped
    assert fit("cut") == fit("whole")
    assert logs_of(tmp_path / "cut") == logs_of(tmp_path / "whole")


def test_a_checkpoint_restores_the_values_of_a_lost_log(tmp_path):
    def script():
        trainer = level_trainer(directory=tmp_path, if_exists="resume", callbacks=[logging_everywhere()])
        trainer.fit(1)
        trainer.fit(1)
        return trainer.state.history

    whole = script()
    (tmp_path / "events.jsonl").unlink()
    with pytest.warns(fk.FitWarning, match="restored from the checkpoint"):
        assert script() == whole
    assert fk.History.load(tmp_path) == whole


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"val_loss": 1}, ValueError, "clashes with one of this run's scores"),
        ({"lr": 1}, ValueError, "clashes with the lr"),
        ({"step": 1}, ValueError, "placed at run.step"),
        ({"taken": 1}, ValueError, "another callback"),
        ({"a": np.zeros(3)}, TypeError, r"shape \(3,\).*\.mean\(\)"),
        ({"a": None}, TypeError, "None.*Leave the name out"),
        ({"a": np.complex64(1j)}, TypeError, "one real number or text"),
        ({"a": ["text"]}, TypeError, "a list"),
    ],
)
def test_a_bad_name_or_value_is_refused_and_nothing_is_recorded(values, error, message):
    other = hook()
    other.logs = {"taken": "max"}
    trainer = level_trainer(valid=zeros(1))
    with pytest.raises(error, match=message):
        trainer.fit(1, callbacks=[hook(on_epoch_begin=lambda run: run.log(good=1, **values)), other])
    assert trainer.state.history.logged == {}


def test_a_dict_by_position_is_explained():
    with pytest.raises(TypeError, match=r"\*\*values"):
        level_trainer().fit(1, callbacks=[hook(on_fit_begin=lambda run: run.log({"a": 1}))])


@pytest.mark.parametrize(
    ("logs", "message"),
    [({"loss": "min"}, "scores"), ({"lr": "min"}, "the lr"), ({"a": "max"}, "another"), ({"b": "up"}, "direction")],
)
def test_a_bad_declaration_is_refused_before_step_1(tmp_path, logs, message):
    first, second = hook(), hook()
    first.logs, second.logs = {"a": "max"}, logs
    trainer = level_trainer(directory=tmp_path / "run")
    with pytest.raises(ValueError, match=message):
        trainer.fit(1, callbacks=[first, second])
    assert trainer.state.step == 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("own", [[], {"loss": [0.5]}])
def test_a_callback_may_keep_its_own_records_under_the_name_logs(own):
    callback = hook()
    callback.logs = own
    assert level_trainer().fit(1, callbacks=[callback]).history.epochs == [1]


def test_a_refused_fit_leaves_no_value_in_the_trainers_history():
    trainer = level_trainer()
    with pytest.raises(ValueError, match="needs a validation set"):
        trainer.fit(1, callbacks=[hook(on_fit_begin=lambda run: run.log(a=1)), fk.EarlyStopping()])
    assert trainer.state.history.logged == {}
