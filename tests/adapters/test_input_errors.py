"""Inputs that do not fit the model are refused before step 1, with the cause and the fix."""

import numpy as np
import pytest
from flax import nnx
from helpers import Identity
from refusals import refused

import fitkit as fk

RNGS = nnx.Rngs(0)


@pytest.mark.parametrize(
    ("layer", "shape", "parts"),
    [
        (nnx.Linear(4, 3, rngs=RNGS), (9, 5), ["(9, 5)", "layers.0 (Linear)", "last axis of 4"]),
        (nnx.Linear(1, 3, rngs=RNGS), (9,), ["x[..., None]"]),
        (nnx.Linear(16, 3, rngs=RNGS), (9, 4, 4), ["x.reshape(len(x), -1)"]),
        (nnx.Conv(1, 3, (3, 3), rngs=RNGS), (9, 8, 8), ["(9, 8, 8)", "Conv", "x[..., None]"]),
        (nnx.Conv(1, 3, 3, rngs=RNGS), (9, 8), ["x[..., None]"]),
        (nnx.Conv(3, 3, (3, 3), rngs=RNGS), (9, 3, 8, 8), ["np.moveaxis(x, 1, -1)", "height, width, 3"]),
        (nnx.Conv(3, 3, 3, rngs=RNGS), (9, 3, 20), ["np.moveaxis"]),
        (nnx.Conv(4, 3, 3, rngs=RNGS), (9, 4), ["x[..., None]"]),
        (nnx.RNN(nnx.GRUCell(1, 4, rngs=RNGS)), (9, 4), ["layers.0 (RNN)", "x[..., None]"]),
        (nnx.RNN(nnx.GRUCell(3, 4, rngs=RNGS)), (9, 3, 7), ["layers.0 (RNN)", "np.moveaxis"]),
        (nnx.BatchNorm(4, rngs=RNGS), (9, 5), ["BatchNorm", "last axis of 4"]),
        (nnx.Embed(4, 3, rngs=RNGS), (9,), ["Embed", "integer ids"]),
    ],
)
def test_inputs_that_do_not_fit_name_the_layer_with_a_fix(layer, shape, parts):
    message = refused(nnx.Sequential(layer), "mse", (np.zeros(shape), np.zeros((9, 3))), kind=fk.ShapeError)
    assert all(part in message for part in parts), message


def test_an_id_beyond_the_embedding_is_refused():
    y = [0, 1, 0]
    assert "id 4 at row 2" in refused(nnx.Embed(4, 2, rngs=RNGS), "cross_entropy", ([0, 1, 3], y), ([0, 1, 4], y))


def test_a_negative_id_gives_a_warning():
    with pytest.warns(fk.FitWarning, match="reads as id 3"):
        fk.compile(nnx.Embed(4, 2, rngs=RNGS), loss="mse").predict([0, -1])


def test_a_bug_in_the_model_is_not_blamed_on_the_data():
    net = nnx.Sequential(Identity(), lambda x: x.no_such_method())
    assert "no_such_method" in refused(net, "mse", (np.zeros(9), np.zeros(9)), kind=AttributeError)


def test_a_pair_for_a_layer_that_takes_one_array_is_explained():
    with pytest.raises(fk.ShapeError, match="pass x alone"):
        fk.compile(nnx.Linear(4, 3, rngs=RNGS), loss="mse").predict((np.zeros((2, 4)), np.zeros(2)))
