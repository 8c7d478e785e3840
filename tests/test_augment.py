import jax
import numpy as np
import pytest
from helpers import Identity, quiet
from scipy.special import softmax

import fitkit as fk

KEY = jax.random.key(0)
IMAGES = np.arange(1.0, 1 + 64 * 16).reshape(64, 4, 4, 1)


def test_flips_and_crops_move_images_and_masks_together():
    x, y = fk.augment.flip(targets=True)(KEY, IMAGES, IMAGES[..., 0])
    flipped = (x == IMAGES[:, :, ::-1]).all((1, 2, 3))
    assert 16 < flipped.sum() < 48
    assert (x[~flipped] == IMAGES[~flipped]).all()
    assert (x[..., 0] == y).all()
    x, y = fk.augment.crop(1, targets=True)(KEY, IMAGES, IMAGES[..., 0])
    padded = np.pad(IMAGES, [(0, 0), (1, 1), (1, 1), (0, 0)])
    matches = np.array([(x == padded[:, i : i + 4, j : j + 4]).all((1, 2, 3)) for i in range(3) for j in range(3)])
    assert matches.any(0).all()
    assert matches.any(1).all()
    assert (x[..., 0] == y).all()


@pytest.mark.parametrize("mix", [fk.augment.mixup(1), fk.augment.cutmix()], ids=repr)
def test_targets_are_blended_as_the_inputs_are(mix):
    levels = np.arange(64.0)
    x, y = mix(KEY, np.ones((64, 8, 8, 1)) * levels[:, None, None, None], levels)
    np.testing.assert_allclose(x.mean((1, 2, 3)), y, atol=1e-4)
    assert (y != levels).mean() > 0.5


def test_only_training_is_augmented_and_tta_averages_probabilities():
    x, y = np.array([[0.0, 2], [3, 0]]), [1, 0]
    model = fk.compile(Identity(), loss="cross_entropy", augment=fk.augment.flip(1, p=1))
    history = quiet(model, (x, y), (x, y)).fit(1).history
    assert (history["accuracy"], history["val_accuracy"]) == ([0], [1])
    expected = (softmax(x, 1) + 3 * softmax(x[:, ::-1], 1)) / 4
    for data in ((x, y), x):
        np.testing.assert_allclose(model.get_preds(data, tta=3).preds, expected, 1e-5)
    with pytest.raises(ValueError, match="augment="):
        fk.compile(Identity(), loss="mse").get_preds(x, tta=2)


def test_what_mixing_would_spoil_is_refused():
    x = np.eye(2)
    for loss, data in [
        ("cross_entropy", fk.Dataset(x, [0, 1], weights=[1, 2])),
        (lambda out, y: out[:, 0], (x, [0, 1])),
    ]:
        with pytest.raises(fk.DataError, match="mixup"):
            quiet(fk.compile(Identity(), loss=loss, augment=fk.augment.mixup()), data).fit(1)
