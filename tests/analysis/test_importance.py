import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, quiet

import fitkit as fk


def test_importance_matches_the_formula_for_a_linear_model():
    """Shuffling a feature of variance 1 and weight w adds 2 w² to the squared error."""
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 3)), columns=["a", "b", "c"])
    before = x.copy()
    net = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    net.kernel[...] = jnp.array([[1.0], [3.0], [0.0]])
    data = (x, x.a + 3 * x.b)
    found = quiet(fk.compile(net, loss="mse"), data, data, batch_size=500).permutation_importance()
    assert list(found) == ["b", "a", "c"]
    assert list(found.values()) == pytest.approx([18, 2, 0], rel=0.06)
    assert x.equals(before)
    assert found.plot().get_yticklabels()[0].get_text() == found.to_pandas().index[0] == "b"


def test_importance_of_channels_by_a_metric():
    x = np.random.default_rng(0).normal(size=(200, 5, 2))
    model = fk.compile(nnx.Sequential(Identity(), lambda x: x[..., 1].sum(1)), loss="binary_cross_entropy")
    found = model.permutation_importance((x, x[..., 1].sum(1) > 0), metric="accuracy")
    assert found.baseline == 1
    assert found[0] == 0
    assert found[1] == pytest.approx(0.5, abs=0.08)
