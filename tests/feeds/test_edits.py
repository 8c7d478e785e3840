"""What a callback edits in place is seen from the next pass on, wherever the data is kept."""

import numpy as np
import pytest
from helpers import Identity, hook, quiet

import fitkit as fk
from fitkit.feeds.edits import digest_of


def fit_with_edit(edit, data):
    trainer = quiet(fk.compile(Identity(), loss="mae"), data, data)
    return trainer.fit(2, callbacks=[hook(on_epoch_end=lambda run, scores: edit())]).history


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_edited_inputs_are_seen_in_the_next_epoch(is_on_disk, tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=4) if is_on_disk else np.zeros(4, np.float32)
    history = fit_with_edit(lambda: x.fill(3), (x, np.zeros(4, np.float32)))
    assert history["loss"] == history["val_loss"] == [0, 3]


def test_edited_weights_are_seen_in_the_next_epoch():
    weights = np.ones(4)
    data = fk.Dataset(np.arange(4.0), np.zeros(4), weights=weights)
    assert fit_with_edit(lambda: weights[:3].fill(0), data)["loss"] == [1.5, 3]


def test_edited_data_is_checked_again():
    weights = np.ones(4)
    with pytest.raises(fk.DataError, match="weights has -1"):
        fit_with_edit(lambda: weights.fill(-1), fk.Dataset(np.zeros(4), np.zeros(4), weights=weights))


@pytest.mark.parametrize(
    "edit", [np.random.default_rng(0).shuffle, lambda x: np.negative(x, out=x), lambda x: x[1000, 3:4].fill(0)]
)
@pytest.mark.parametrize("columns", [slice(None), slice(1, None)])
def test_the_digest_of_a_large_array_shows_any_edit(edit, columns):
    x = np.random.default_rng(0).normal(size=(255 * 509, 5))[:, columns]
    before = digest_of(fk.Dataset(x))
    edit(x)
    assert digest_of(fk.Dataset(x)) != before
