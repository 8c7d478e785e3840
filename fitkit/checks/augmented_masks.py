"""Warning of an augmentation that moves images and leaves their masks where they were."""

from collections.abc import Sequence

import jax

from fitkit import augment
from fitkit.data.batch import Rows
from fitkit.errors import warn
from fitkit.step.augment import Augmentation


def warn_of_unmoved_masks(augmentations: Sequence[Augmentation], batch: Rows) -> None:
    """Warn if a target has a value for each pixel, and a built-in augmentation moves only the inputs' pixels."""
    image_shape = getattr(batch.x, "shape", ())
    if len(image_shape) < 4:  # With one spatial axis, a target of that length may as well be a forecast or one-hot.
        return
    spatial_axes = range(1, len(image_shape) - 1)
    masks = [y for y in jax.tree.leaves(batch.y) if y.shape[: len(image_shape) - 1] == image_shape[:-1]]
    for one in augmentations:
        if not masks or not isinstance(one, augment.Augmentation) or one.moves_targets:
            continue
        if one.pads or one.flipped_axis in spatial_axes:
            warn(
                f"{one} moves the pixels of the inputs {image_shape}, but not those of the targets {masks[0].shape}, "
                "so they no longer match. Give it targets=True. If you mean this, call it from a function of your "
                "own: lambda key, x, y: augmentation(key, x, y)."
            )
