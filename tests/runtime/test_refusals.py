"""Data that cannot be scored is refused before step 1, with the cause and the fix."""

import numpy as np
import pytest
from flax import nnx
from helpers import Identity, Net, blobs
from refusals import refused

import fitkit as fk


def test_validation_data_is_checked_too():
    x, y = blobs(9)
    assert "validation inputs" in refused(Net(), "cross_entropy", (x, y), (x[:, :3], y))
    assert "(9, 3) but the validation targets are (9, 2)" in refused(Net(), "mse", (x, x[:, :3]), (x, x[:, :2]))
    assert "validation targets have the label 3" in refused(Net(), "cross_entropy", (x, y), (x, y + 1))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "parts"),
    [
        ("cross_entropy", 3, [1, 2, 3], ["label 3", "0 to 2", "1-based"]),
        ("cross_entropy", 2, [0, -1, 0], ["label -1 at row 1"]),
        ("cross_entropy", 2, [0.0, 1.5, 0], ["1.5", "whole"]),
        ("cross_entropy", 2, [[1, 1], [0, 1], [0, 1]], ["sum to 1", "binary_cross_entropy"]),
        ("cross_entropy", 1, [0, 1, 0], ["binary_cross_entropy"]),
        ("cross_entropy", 3, np.eye(3)[:, :2], ["(3, 3)", "(3, 2)"]),
        ("cross_entropy", 2, ["a", "b", "c"], ["3 classes"]),
        ("binary_cross_entropy", 1, [-1, 1, 1], ["-1 at row 0", "0 to 1"]),
        ("mse", 3, [0, 1, 2], ["(3, 3)", "(3,)", "cross_entropy"]),
        ("mse", 1, ["a", "b", "c"], ["text"]),
        ("mse", 1, None, ["no training targets"]),
    ],
)
def test_impossible_targets_are_refused(loss, outputs, y, parts):
    message = refused(Identity(), loss, fk.Dataset(np.zeros((3, outputs)), y))
    assert all(part in message for part in parts), message


def test_a_model_that_loses_the_rows_is_refused():
    net = nnx.Sequential(Identity(), lambda x: x.mean(0))
    assert "each of the 9 rows" in refused(net, "mse", (np.zeros((9, 2)), np.zeros(9)))


def test_row_weights_that_are_all_zero_are_refused():
    assert "all 0" in refused(Net(), "cross_entropy", fk.Dataset(*blobs(3), weights=[0, 0, 0]))
