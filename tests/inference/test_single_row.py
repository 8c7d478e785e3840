"""One row with no axis of rows is named as the cause."""

import numpy as np
import pytest
from flax import nnx

import fitkit as fk

RNGS = nnx.Rngs(0)
CONV = nnx.Conv(1, 2, (3, 3), rngs=RNGS)
MLP = nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(36, 2, rngs=RNGS))


@pytest.mark.parametrize(
    ("module", "shape", "fix"),
    [
        (CONV, (6, 6, 1), "single row.*: x[None]."),
        (CONV, (6, 6), "single row.*: x[None, ..., None]"),
        (MLP, (6, 6), "single row.*: x[None]."),
        (nnx.Linear(5, 2, rngs=RNGS), (5,), "single row.*: x[None]."),
        (CONV, (5, 6, 6), "channel axis seems to be missing"),
        (nnx.Linear(1, 2, rngs=RNGS), (5,), "feature axis seems to be missing"),
    ],
)
@pytest.mark.parametrize("method", ["predict", pytest.param("get_preds", marks=pytest.mark.slow)])
def test_the_advice_names_the_axis_that_is_missing(method, module, shape, fix):
    with pytest.raises(fk.ShapeError, match=fix.replace("[", r"\[")):
        getattr(fk.compile(module, loss="mse"), method)(np.zeros(shape))


def test_flattened_images_get_the_networks_own_advice():
    model = fk.compile(fk.nets.ResNet(2, depth=(1,), widths=(4,), stem_width=4), loss="cross_entropy")
    with pytest.raises(fk.ShapeError, match="Reshape them"):
        model.predict(np.zeros((5, 784)))
