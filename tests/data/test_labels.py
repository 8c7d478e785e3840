"""The classes that a user gives to a dataset."""

import numpy as np
import pandas as pd
import pytest
from helpers import Identity, quiet

import fitkit as fk

# As logits, these predict the classes 0, 1, 1, 0. The true classes are 0, 1, 0, 0.
X = np.eye(2)[[0, 1, 1, 0]]
TRUE = np.array([0, 1, 0, 0])
NAMES = np.array(["ok", "fraud"])


def fitted(data, loss="cross_entropy"):
    model = fk.compile(Identity(), loss=loss, optimizer="sgd", metrics=["precision"])
    return model, quiet(model, data).fit(1).history["precision"]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (NAMES[TRUE], ["ok", "fraud"]),
        (pd.Categorical(NAMES[TRUE]), NAMES),
        (TRUE, ["ok", "fraud"]),
        (pd.get_dummies(NAMES[TRUE]), ["ok", "fraud"]),
        (np.array([4, 2])[TRUE], [4, 2]),
        (1 - TRUE, [1, 0]),
        (TRUE, [0, 1]),
    ],
    ids=["text", "categorical", "class numbers", "one-hot frame", "numbers", "reversed", "in order"],
)
def test_the_last_class_is_the_positive_one(y, classes):
    model, precision = fitted(fk.Dataset(X, y, classes=classes))
    assert precision == [0.5]
    assert model.get_preds(X).decoded.tolist() == [classes[number] for number in (0, 1, 1, 0)]


def test_a_subset_keeps_the_classes_that_its_rows_lack():
    data = fk.Dataset(X, NAMES[TRUE], classes=NAMES)[[0, 2, 3]]
    assert fk.compile(Identity(), loss="cross_entropy").get_preds(data).classes == ("ok", "fraud")


def test_classes_name_the_columns_of_multilabel_targets():
    model, _ = fitted(fk.Dataset(X, X, classes=["red", "big"]), "binary_cross_entropy")
    predictions = model.get_preds(X)
    assert predictions.classes == ("red", "big")
    assert predictions.decoded.tolist() == X.tolist()


def test_several_targets_take_a_dict():
    data = fk.Dataset(X, {"kind": NAMES[TRUE], "size": X}, classes={"kind": NAMES})
    model = fk.compile(Pair(), loss={"kind": "cross_entropy", "size": "mae"})
    assert model.get_preds(data).output("kind").classes == ("ok", "fraud")


class Pair(Identity):
    def __call__(self, x):
        return {"kind": super().__call__(x), "size": x}


def test_another_order_than_the_models_gives_a_warning():
    model, _ = fitted(fk.Dataset(X, NAMES[TRUE], classes=NAMES))
    with pytest.warns(fk.FitWarning, match=r"already stand for \['ok', 'fraud'\]"):
        assert model.evaluate(fk.Dataset(X, NAMES[TRUE], classes=["fraud", "ok"]))["precision"] == 0.5


@pytest.mark.parametrize(
    ("y", "classes", "message"),
    [
        (NAMES[TRUE], ["ok", "Fraud"], "'fraud' at row 1.*differs from 'Fraud' only in spaces or case"),
        (TRUE, [1, 2], "label 0 at row 0"),
        (NAMES[TRUE], [0, 1], "are text"),
        (NAMES[TRUE], {"ok", "fraud"}, "must be a list"),
        (NAMES[TRUE], ["ok", "fraud", "ok"], "different labels"),
        (NAMES[TRUE], "ok", "must be a list"),
        ({"a": TRUE, "b": TRUE}, NAMES, "which of the targets"),
        (None, NAMES, "there are none"),
    ],
)
def test_classes_that_do_not_fit_are_refused(y, classes, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset(X, y, classes=classes)


@pytest.mark.parametrize(
    ("y", "classes"),
    [([3, 7, -1, 3], [3, 7, -1]), (pd.Categorical([3, 7, -1, 3]), None), (pd.Categorical([0, 1, -1, 0]), None)],
)
def test_the_ignored_label_is_not_a_class(y, classes):
    model = fk.compile(Identity(), loss=fk.losses.CrossEntropy(ignore_index=-1))
    predictions = model.get_preds(fk.Dataset(X, y, classes=classes))
    assert predictions.targets.tolist() == list(y)
    assert predictions.confusion_matrix().tolist() == [[2, 0], [0, 1]]
    assert predictions.losses[2] == 0


def test_an_ignore_index_that_would_hide_another_class_is_refused():
    model = fk.compile(Identity(), loss=fk.losses.CrossEntropy(ignore_index=1))
    with pytest.raises(fk.DataError, match="also the index of the class 2"):
        model.evaluate(fk.Dataset(X, TRUE + 1, classes=[1, 2]))


def test_a_series_as_pos_weight_goes_by_the_names_of_the_columns():
    loss = fk.losses.BinaryCrossEntropy(pos_weight=pd.Series({"b": 5, "a": 1}))
    data = fk.Dataset(np.zeros((1, 2)), pd.DataFrame({"a": [0], "b": [1]}))
    assert fk.compile(Identity(), loss=loss, metrics=[]).evaluate(data)["loss"] == pytest.approx(3 * np.log(2))
