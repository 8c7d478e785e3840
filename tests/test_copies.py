"""Copies of public objects are independent of their originals."""

import copy
import pickle

import numpy as np
import pytest
from flax import linen
from helpers import Level, level_trainer, mean_output, quiet, zeros

import fitkit as fk


def weight_of(model):
    return float(model.module.weight[...])


def test_a_deep_copy_of_a_model_trains_alone():
    trainer = level_trainer()
    trainer.fit(1)
    twin = copy.deepcopy(trainer.model)
    quiet(twin, zeros(4), batch_size=1).fit(2)
    assert (weight_of(trainer.model), weight_of(twin)) == (-4, -12)


def test_a_deep_copy_of_a_linen_model_gets_variables_of_its_own():
    model = fk.compile(linen.Dense(1), loss="mse")
    twin = copy.deepcopy(model)
    twin.predict(np.ones((2, 3)))
    model.predict(np.ones((2, 2)))
    assert [each.variables["params"]["kernel"].shape for each in (model, copy.deepcopy(twin))] == [(2, 1), (3, 1)]


def test_a_deep_copy_of_a_trainer_goes_on_as_the_original_does():
    batches = [(np.zeros(1, np.float32), np.full(1, target, np.float32)) for target in range(5)]
    model = fk.compile(Level(), loss="mse", optimizer="adam", lr=0.1)
    trainer = quiet(model, fk.Stream(batches, steps_per_epoch=2), callbacks=[fk.EarlyStopping(monitor="loss")])
    trainer.fit(1)
    twin = copy.deepcopy(trainer)
    twin.fit(2)
    assert trainer.history.epochs == [1]
    trainer.fit(2)
    assert twin.history == trainer.history
    assert weight_of(twin.model) == weight_of(model)


def test_a_trainer_with_a_directory_is_not_copied(tmp_path):
    with pytest.raises(TypeError, match="both would write there"):
        copy.deepcopy(level_trainer(directory=tmp_path))


def test_pickling_says_how_to_save():
    trainer = level_trainer()
    for value in (trainer, trainer.model):
        with pytest.raises(TypeError, match=r"model\.save\(path\)"):
            pickle.dumps(value)


def test_results_data_and_used_callbacks_can_be_copied(tmp_path):
    callbacks = [fk.EarlyStopping(), fk.Rollback(), fk.ReduceLROnPlateau(), fk.TimeLimit(600)]
    trainer = quiet(fk.compile(Level(), loss=mean_output, optimizer="sgd"), zeros(4), zeros(4), batch_size=1)
    result = trainer.fit(1, callbacks=callbacks)
    values = [result, result.summary(), trainer.state, trainer.evaluate_all({"a": zeros(4)}), trainer.get_preds()]
    values += [trainer.train_data, fk.Stream([zeros(4)]), fk.augment.flip(), fk.losses.CrossEntropy()]
    assert [repr(copy.deepcopy(value)) for value in values] == [repr(value) for value in values]
    assert copy.deepcopy(callbacks)[0].patience == 5


def test_a_copy_of_an_interrupter_is_stopped_alone():
    interrupter = fk.Interrupter()
    copy.deepcopy(interrupter).stop()
    assert not interrupter.should_stop


def test_a_copy_of_a_tracker_has_its_settings(tmp_path):
    tracker = fk.TensorBoard(tmp_path, log_every=2)
    twin = copy.deepcopy(tracker)
    assert twin is not tracker
    assert (twin.directory, twin.log_every) == (tracker.directory, 2)
