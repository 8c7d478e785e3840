import copy
import warnings

import pytest
from flax import nnx
from fold_helpers import DATA, X, Y, compiled, fitted, linear, train_linear
from helpers import blobs

import fitkit as fk


def warnings_of(train, workers=3):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", fk.FitWarning)
        fk.cross_validate(train, DATA, 3, workers=workers)
    return [str(warning.message) for warning in given if warning.category is fk.FitWarning]


@pytest.mark.parametrize(
    ("rows", "finding"),
    [
        (lambda train, valid: valid, "trains on 16 of its 16 validation rows"),
        (lambda train, valid: (X, Y), "trains on 16 of its 16 validation rows"),
        (lambda train, valid: (-X, Y), "as many as the whole data has"),
    ],
)
def test_training_on_validation_rows_is_told_once(rows, finding):
    (message,) = warnings_of(lambda train, valid, fold: train_linear(rows(train, valid), valid, fold))
    assert finding in message


def test_rows_that_the_data_has_twice_are_no_leak():
    folds = fk.cross_validate(train_linear, DATA[[0, 1, 2, 3] * 12], 3)
    assert len(folds) == 3


@pytest.mark.parametrize(
    ("rows", "finding"), [(DATA, "is of 48"), (DATA[:45], "is of 45"), (DATA[:30], "have the same Standardize")]
)
def test_a_preparation_from_outside_the_fold_is_told(rows, finding):
    shared = fk.Standardize(rows)
    (message,) = warnings_of(lambda train, valid, fold: fitted(compiled(linear(), prepare=shared), train, valid))
    assert finding in message


@pytest.mark.parametrize("build", [linear, lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0))])
def test_a_module_that_all_folds_train_is_told(build):
    module = build()
    (message,) = warnings_of(lambda train, valid, fold: fitted(compiled(module), train, valid))
    assert "train the very same weights" in message


def test_weights_that_come_from_another_fold_through_a_file_are_told(tmp_path):
    def train(train, valid, fold):
        model = compiled(linear())
        if fold:
            model.load(tmp_path)
        trainer = fitted(model, train, valid)
        model.save(tmp_path)
        return trainer

    (message,) = warnings_of(train, workers=1)
    assert "Fold 1 starts from weights that fold 0 has trained" in message


def test_a_copy_of_a_model_that_was_trained_on_the_whole_data_is_told():
    model = train_linear(DATA, None, 0).model
    (message,) = warnings_of(lambda train, valid, fold: fitted(copy.deepcopy(model), train, valid))
    assert "an earlier fit has trained on this data" in message


def test_copies_of_a_model_that_was_trained_on_other_data_are_no_leak():
    model = train_linear(blobs(32, seed=5), None, 0).model
    assert not warnings_of(lambda train, valid, fold: fitted(copy.deepcopy(model), train, valid))


def test_a_shared_frozen_part_is_no_leak():
    body = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

    def train(train, valid, fold):
        model = compiled(nnx.Sequential(body, nnx.Linear(3, 3, rngs=nnx.Rngs(0))), trainable="layers.1")
        trainer = fitted(model, train, valid)
        trainer.fit(1)
        return trainer

    assert not warnings_of(train)


def test_a_leak_can_be_allowed():
    module = linear()
    assert not warnings_of(lambda train, valid, fold: fitted(compiled(module, allow="fold_leak"), train, valid))


def test_a_filter_turns_a_leak_into_an_error_that_names_the_fold():
    with pytest.raises(fk.FitWarning, match="Raised in fold"):
        fk.cross_validate(lambda train, valid, fold: train_linear(DATA, valid, fold), DATA, 3)
