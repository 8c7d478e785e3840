"""The arguments that `fk.compile` refuses."""

import pytest
from helpers import Net

import fitkit as fk


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"loss": "crossentropy"}, "cross_entropy"),
        ({"optimizer": "AdamW"}, "adamw"),
        ({"metrics": ["acuracy"]}, "accuracy"),
    ],
)
def test_unknown_names_list_the_nearest_first(options, nearest):
    with pytest.raises(ValueError, match=f"nearest first: '{nearest}'"):
        fk.compile(Net(), **{"loss": "cross_entropy", **options})


def test_a_classification_metric_is_refused_under_a_regression_loss():
    with pytest.raises(ValueError, match="regression"):
        fk.compile(Net(), loss="mse", metrics=["accuracy"])


def test_a_class_in_place_of_a_module_is_refused():
    with pytest.raises(TypeError, match="the class Net"):
        fk.compile(Net, loss="mse")
