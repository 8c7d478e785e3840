"""The table of layers that `model.summary` gives."""

import numpy as np
from helpers import Net

import fitkit as fk


def test_summary_lists_each_layer_with_its_sizes():
    lines = [line.split() for line in fk.compile(Net(), loss="mse").summary(np.zeros((5, 4))).splitlines()]
    assert ["first", "Linear", "(5,", "8)", "32"] in lines
    assert ["head", "Linear", "(5,", "3)", "27"] in lines
    assert lines[-1][:3] == ["75", "parameters,", "16"]
