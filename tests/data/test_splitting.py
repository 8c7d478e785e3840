"""A split in order that leaves a side without some classes."""

import numpy as np
import pytest

import fitkit as fk

SORTED = np.repeat([0, 1], [15, 5])


def split(y, fraction=0.2, **options):
    rows = len(y["kind"] if isinstance(y, dict) else y)
    return fk.Dataset(np.zeros(rows), y).split(fraction, shuffle=False, **options)


@pytest.mark.parametrize(
    "y",
    [SORTED, SORTED > 0, SORTED[:, None] * 1.0, np.array(["a", "b"])[SORTED], np.eye(2)[SORTED], {"kind": SORTED}],
    ids=["numbers", "booleans", "floats", "text", "one-hot", "dict"],
)
def test_one_class_in_validation_gives_a_warning(y):
    with pytest.warns(fk.FitWarning, match=r"validation set has only one class.*stratify=True.*data\[:16\]"):
        split(y)


def test_one_class_in_training_gives_a_warning():
    with pytest.warns(fk.FitWarning, match="training set has only one class, 0"):
        split([0] * 16 + [1, 0, 1, 0])


def test_classes_that_training_never_sees_give_a_warning():
    with pytest.warns(fk.FitWarning, match=r"training set lacks the classes \[8, 9\]"):
        split(np.repeat(np.arange(10), 5))


@pytest.mark.parametrize(
    "y",
    [np.arange(20) % 2, np.arange(20), SORTED + 0.5, np.zeros(20), [0, 1, 1, 0, 1, 0, 0, 1, 0, 0], np.ones((20, 3))],
    ids=["mixed", "counts", "quantity", "constant", "by chance", "several values"],
)
def test_other_targets_give_no_warning(y):
    split(y)


def test_stratifying_in_order_gives_no_warning():
    assert split(SORTED, stratify=True)[1].index.tolist() == [12, 13, 14, 19]
