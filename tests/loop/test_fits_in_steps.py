"""Fits that are given `steps`: their length, their place in the data, and the validations that they go by."""

import copy
import itertools
import json
import signal

import numpy as np
import optax
import pytest
from helpers import (
    Identity,
    Level,
    blobs,
    hook,
    level_trainer,
    logs_of,
    mean_output,
    net_trainer,
    python,
    quiet,
    same_bits,
    weights_of,
    zeros,
)

import fitkit as fk

ROWS = np.arange(8, dtype=np.float32)


def row_trainer(train=(ROWS, ROWS), valid=None, accumulate=1, **options):
    """The loss of a step is the mean of its rows, so the history shows which rows were trained on."""
    model = fk.compile(Identity(), loss=mean_output, optimizer="sgd", accumulate=accumulate)
    return quiet(model, train, valid, **{"batch_size": 1, "shuffle": False, **options})


def counting(end=None):
    for number in itertools.islice(itertools.count(), end):
        yield np.float32([number]), np.float32([0])


def rows_seen(trainer):
    return trainer.history.steps["loss"].tolist()


def distance(outputs, targets):
    """Targets of 0 give a gradient of 1, and others the squared error."""
    return (outputs - targets) ** 2 * (targets != 0) + outputs * (targets == 0)


def valley_trainer(train=None, **options):
    """Each step lowers the weight by 1, and the validation loss is the square of its distance from -6."""
    model = fk.compile(Level(), loss=distance, optimizer="sgd", lr=1.0)
    valid = (np.zeros(1, np.float32), np.float32([-6]))
    return quiet(model, train or fk.Stream(counting), valid, **{"batch_size": 1, **options})


def weight_of(trainer):
    return float(trainer.model.module.weight[...])


def test_a_fit_takes_exactly_its_steps_across_epochs():
    trainer = row_trainer()
    result = trainer.fit(steps=19)
    assert rows_seen(trainer) == [*range(8), *range(8), 0, 1, 2]
    assert (trainer.state.step, trainer.state.epoch, result.stop_reason) == (19, 2, None)
    assert result.history["loss"] == [3.5, 3.5]


@pytest.mark.parametrize(
    "train",
    [(ROWS, ROWS), fk.Stream(lambda: counting(8)), fk.Stream(lambda epoch: counting(8), steps_per_epoch=8)],
    ids=["arrays", "no length", "length"],
)
def test_later_fits_go_on_from_the_same_row_and_end_each_epoch_once(train):
    trainer = row_trainer(train)
    trainer.fit(steps=3)
    assert trainer.fit(steps=5).history.epochs == [1]
    trainer.fit(steps=2)
    trainer.fit(2)
    assert rows_seen(trainer) == [*range(8)] * 3
    assert trainer.history["loss"] == [3.5] * 3


def test_an_endless_stream_is_read_once_from_fit_to_fit():
    batches = counting()
    trainer = row_trainer(fk.Stream(lambda: batches), accumulate=2)
    for _ in range(3):
        trainer.fit(steps=2)
    assert rows_seen(trainer) == [0.5, 2.5, 4.5, 6.5, 8.5, 10.5]


def test_a_loader_that_shuffles_anew_is_not_opened_again_within_an_epoch():
    generator = np.random.default_rng(0)
    trainer = row_trainer(fk.Stream(lambda: ((ROWS[[i]], ROWS[[i]]) for i in generator.permutation(8))))
    trainer.fit(steps=3)
    trainer.fit(steps=5)
    assert sorted(rows_seen(trainer)) == [*range(8)]


def test_an_error_beyond_the_last_step_waits_for_the_fit_that_reaches_it():
    def failing():
        yield from counting(3)
        raise OSError("no disk")

    trainer = row_trainer(fk.Stream(failing))
    trainer.fit(steps=3)
    with pytest.raises(OSError, match="no disk"):
        trainer.fit(steps=1)


@pytest.mark.slow
def test_two_fits_and_a_copy_equal_one_fit_bit_for_bit():
    whole, parts = net_trainer(0.5), net_trainer(0.5, validate_every_steps=4)
    whole.fit(2)
    parts.fit(steps=3)
    twin = copy.deepcopy(parts)
    for trainer in (parts, twin):
        trainer.fit(steps=11)
        assert same_bits(weights_of(trainer.model.module), weights_of(whole.model.module))
        assert trainer.history.steps == whole.history.steps


@pytest.mark.parametrize("steps", [4, 5])
def test_another_batch_size_leaves_out_no_row(steps):
    trainer = row_trainer()
    trainer.fit(steps=steps)
    trainer.batch_size = 2
    assert trainer.fit(1).history.steps["loss"].tolist() == [4.5, 6.5]


def test_a_metric_added_within_an_epoch_scores_the_rest_of_it():
    trainer = row_trainer((ROWS, 0 * ROWS))
    trainer.fit(steps=6)
    assert trainer.add_metric("mae").fit(1).history["mae"] == [6.5]


def test_a_fit_stopped_in_an_epochs_validation_leaves_the_next_a_whole_epoch():
    trainer = row_trainer(valid=zeros(1))
    trainer.fit(steps=20, callbacks=[hook(on_split_begin=lambda run, split: split == "valid" and run.stop())])
    trainer.fit(1)
    assert rows_seen(trainer) == [*range(8)] * 2


@pytest.mark.parametrize(("every", "expected"), [(None, [8, 16, 19]), (5, [5, 10, 15, 19]), (8, [8, 16, 19])])
def test_validations_come_by_the_step_or_else_by_the_epoch_and_at_the_end(every, expected):
    passes = []
    listener = hook(on_split_end=lambda run, split, scores: split == "valid" and passes.append(run.step))
    result = row_trainer(valid=zeros(1), validate_every_steps=every).fit(steps=19, callbacks=[listener])
    assert passes == list(result.history.validations) == list(result.history.to_pandas().index) == expected


def test_training_scores_are_means_since_the_last_validation_even_with_no_validation_set():
    trainer = row_trainer(fk.Stream(counting), validate_every_steps=4)
    result = trainer.fit_with_early_stopping(steps=100, patience=2, monitor="loss")
    assert result.history["loss"] == [1.5, 5.5, 9.5]
    assert (result.best_step, trainer.state.step) == (4, 12)
    with pytest.raises(ValueError, match="needs a validation set"):
        trainer.fit(1)


def test_early_stopping_counts_validations_and_the_best_checkpoint_is_its_best_step(tmp_path):
    trainer = valley_trainer(validate_every_steps=2, directory=tmp_path)
    result = trainer.fit_with_early_stopping(steps=100, patience=3)
    assert result.history["val_loss"] == [16, 4, 0, 4, 16, 36]
    assert (result.best_step, weight_of(trainer), trainer.state.best_valid_loss) == (6, -6, 0)
    assert result.stop_reason.endswith("3 validations")
    for which, weight in [("last", -12), ("best", -6)]:
        trainer.model.load(tmp_path, which=which)
        assert weight_of(trainer) == weight
    assert fk.History.load(tmp_path) == trainer.history


def test_a_plateau_counts_validations_and_not_the_epochs_between():
    trainer = valley_trainer(zeros(2), validate_every_steps=3)
    result = trainer.fit(steps=11, callbacks=[fk.ReduceLROnPlateau(0.5, patience=1)])
    assert result.history.steps["lr"].tolist() == [1] * 9 + [0.5] * 2


def test_the_summary_the_table_and_the_plot_go_by_steps():
    trainer = valley_trainer(validate_every_steps=2)
    trainer.fit(steps=2)
    result = trainer.fit(steps=7)
    assert result.summary().rows[1] == ("valid", "loss", 0, 6, 9, 9)
    assert repr(result) == "FitResult(7 steps; best step 6: val_loss 0.0000)"
    assert ">step<" in result.history._repr_html_()
    loss, rate = result.history.plot()
    assert (loss.get_xlabel(), loss.lines[1].get_xdata().tolist()) == ("step", [4, 6, 8, 9])
    assert rate.lines[0].get_xdata().tolist() == [*range(3, 10)]


def test_a_monitor_on_an_endless_stream_that_never_validates_is_told():
    with pytest.warns(fk.FitWarning, match="validate_every_steps"):
        valley_trainer().fit_with_early_stopping(steps=5)


def test_schedules_span_the_steps_of_the_fit():
    expected = level_trainer(10).fit_one_cycle(1).history.steps["lr"]
    trainer = level_trainer(13)
    assert (valley_trainer().fit_one_cycle(steps=10).history.steps["lr"] == expected).all()
    trainer.fit(steps=3)
    assert (trainer.fit_one_cycle(1).history.steps["lr"] == expected).all()
    with pytest.warns(fk.FitWarning, match="Give it the length 50"):
        valley_trainer().fit(steps=50, lr=optax.cosine_decay_schedule(0.1, 5))


@pytest.mark.slow
def test_a_short_fit_on_a_stream_is_told_of_batch_norm():
    trainer = net_trainer()
    with pytest.warns(fk.FitWarning, match="The BatchNorm.* 3 "):
        quiet(trainer.model, fk.Stream(lambda: itertools.repeat(blobs(8)))).fit(steps=3)


@pytest.mark.slow
def test_the_last_checkpoint_has_recalibrated_statistics_even_with_no_validation_set(tmp_path):
    model = net_trainer().model
    x, y = blobs(8)
    quiet(model, (x, y), directory=tmp_path).fit(steps=1, callbacks=[fk.RecalibrateBatchNorm()])
    model.load(tmp_path, which="last")
    np.testing.assert_allclose(model.module.norm.mean[...], (x @ model.module.first.kernel[...]).mean(0), atol=1e-5)


@pytest.mark.slow
def test_a_rollback_goes_back_to_the_last_validation_and_the_fit_keeps_its_length():
    def spoil(run):
        if run.step == 5:
            run.module.weight[...] = np.float32(np.nan)

    trainer = valley_trainer(validate_every_steps=3)
    with pytest.warns(fk.FitWarning, match="weights of step 3"):
        result = trainer.fit(steps=7, callbacks=[fk.Rollback(0.5), hook(5, on_interval=spoil)])
    assert (len(result.history.steps["loss"]), weight_of(trainer)) == (7, -4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "needs its length"), ({"epochs": 1, "steps": 1}, "both"), ({"steps": 0}, "steps"), ({"steps": 1.5}, "steps")],
)
def test_a_length_that_makes_no_sense_is_refused(arguments, message):
    trainer = level_trainer()
    for fit in (trainer.fit, trainer.fit_one_cycle, trainer.fit_with_early_stopping):
        with pytest.raises(ValueError, match=message):
            fit(**arguments)


class StopAtEvent(fk.Callback):
    """Stops the fit in the hook with this number, counted over all fits."""

    def __init__(self, number):
        self.left = number

    def count(self, run, *_):
        self.left -= 1
        if self.left == 0:
            run.stop()

    on_split_begin = on_steps = on_split_end = on_validation = on_epoch_end = count


def script(directory, train, *callbacks):
    sets = {"near": zeros(2), "far": (ROWS[:2], ROWS[:2])}
    options = {"validate_every_steps": 3, "steps_per_call": 1, "shuffle": True, "callbacks": callbacks}
    trainer = row_trainer(train, sets, directory=directory, if_exists="resume", **options)
    for length in ({"steps": 2}, {"steps": 2}, {"steps": 1}, {"epochs": 1}):
        if trainer.fit(**length).stop_reason:
            return None
    return trainer.history


@pytest.mark.parametrize("train", [(ROWS[:4], ROWS[:4]), fk.Stream(lambda: counting(4))], ids=["arrays", "stream"])
@pytest.mark.parametrize("stops", [[12], pytest.param(range(1, 70, 3), marks=pytest.mark.slow)], ids=["few", "all"])
def test_a_script_that_is_stopped_anywhere_resumes_to_the_same_history_and_logs(tmp_path, train, stops):
    expected = script(tmp_path / "whole", train)
    for stop in stops:
        script(tmp_path / str(stop), train, StopAtEvent(stop))
        assert script(tmp_path / str(stop), train) == expected
        assert logs_of(tmp_path / str(stop))[1] == logs_of(tmp_path / "whole")[1]
        assert fk.History.load(tmp_path / str(stop)) == expected


def test_a_resumed_fit_may_be_given_more_steps_but_not_fewer(tmp_path):
    def fit(steps):
        trainer = row_trainer(directory=tmp_path, if_exists="resume")
        trainer.fit(steps=steps)
        return rows_seen(trainer)

    fit(3)
    assert fit(10) == [*range(8), 0, 1]
    with pytest.raises(fk.CheckpointError, match="steps: was 10, is now 9"):
        fit(9)


KILLED = """
    import json, os, signal, sys
    import fitkit as fk
    from helpers import hook, net_trainer, weights_of

    def kill(run):
        if run.step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [fk.Checkpoint(every_steps=2), hook(1, on_interval=kill)]
    trainer = net_trainer(0.5, directory=sys.argv[1], if_exists="resume", validate_every_steps=3, callbacks=callbacks)
    trainer.fit(steps=5)
    result = trainer.fit_one_cycle(steps=14, callbacks=[fk.EarlyStopping(9)])
    weights = [array.tolist() for array in weights_of(trainer.model.module)]
    print(json.dumps([result.best_step, result.history.validations, weights]))
"""


@pytest.mark.slow
def test_a_killed_fit_resumes_in_a_new_process_bit_for_bit(tmp_path):
    def run(name, kill_at):
        process = python(KILLED, tmp_path / name, kill_at)
        return process.communicate()[0], process.returncode

    assert run("killed", 13)[1] == -signal.SIGKILL
    assert json.loads(run("killed", 0)[0]) == json.loads(run("whole", 0)[0])
