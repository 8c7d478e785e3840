import re
from xml.etree import ElementTree

import numpy as np
import pytest

from fitkit.render.svg import loss_chart


@pytest.mark.parametrize(
    "losses", [[1.0], [0.0, 0.0], [-3, 2], [1e-30, 1e30], [np.nan, np.inf, 1], np.linspace(1, 2, 10**6), [1e9, 1e9]]
)
def test_any_losses_give_a_small_valid_chart(losses):
    chart = loss_chart(np.array(losses, np.float32), steps_per_unit=len(losses), x_range=(0, 1))
    assert ElementTree.fromstring(chart).tag.endswith("svg")
    assert not re.search("nan|inf", chart)
    assert len(chart) < 6000
