import numpy as np
import pytest

from fitkit.render.axes import extreme_indices


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_the_extremes(seed):
    generator = np.random.default_rng(seed)
    values = generator.standard_cauchy(generator.integers(2, 5000))
    values[generator.integers(len(values))] = np.nan
    kept = extreme_indices(values, 100)
    assert {0, len(values) - 1, np.nanargmax(values), np.nanargmin(values)} <= set(kept)
    assert len(kept) <= 102
