"""Sliding windows over a series are never copied whole."""

import tracemalloc

import numpy as np
import pytest
from helpers import Identity, quiet

import fitkit as fk

SERIES = np.arange(20_000, dtype=np.float32) % 7
WINDOWS = np.lib.stride_tricks.sliding_window_view(SERIES, 2000)


class Last(Identity):
    def __call__(self, x):
        return super().__call__(x[:, -1])


@pytest.mark.slow
def test_windows_take_far_less_memory_than_a_copy_of_them():
    tracemalloc.start()
    try:
        train, valid = fk.Dataset(WINDOWS, np.zeros(len(WINDOWS))).split(0.01)
        history = quiet(fk.compile(Last(), loss="mae"), train, valid, batch_size=64).fit(1).history
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert history["val_loss"] == [pytest.approx(valid.x[:, -1].mean())]
    assert peak < WINDOWS.nbytes / 5


def test_selected_windows_can_be_used_as_an_array():
    x = fk.Dataset(WINDOWS)[[5, 3]].x
    assert (2 * x).tolist() == (2 * WINDOWS[[5, 3]]).tolist()
    assert x.mean() == np.mean(x) == WINDOWS[[5, 3]].mean()
