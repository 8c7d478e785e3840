"""Warning of inputs that lose their detail as 32-bit floats, because they are rescaled on the device."""

from collections.abc import Sequence

import numpy as np

from fitkit.base.trees import PyTree, named_leaves
from fitkit.base.warner import Warner
from fitkit.data.arrays import device_dtype
from fitkit.prepare.base import to_json
from fitkit.prepare.standardize import Standardize
from fitkit.runtime.parts import ModelParts

# The largest step between neighbouring floats that does no harm, in standard deviations of a channel.
_HARMLESS_STEP = 0.01


def warn_of_rounded_inputs(members: Sequence[ModelParts], x: PyTree, who: str, warner: Warner) -> PyTree:
    """Warn of a channel whose offset dwarfs its spread, and return `x`. A lone model rescales it in 64 bits instead."""
    arrays = named_leaves("x", x)
    for parts in members:
        if not isinstance(parts.preparation, Standardize):
            continue
        for name, own in to_json(parts.preparation)["arrays"].items():
            if name not in arrays or np.can_cast(arrays[name].dtype, device_dtype(np.zeros(()))):
                continue
            steps = np.spacing(np.abs(own["center"]).astype(np.float32)) / own["scale"]
            if steps.max() > _HARMLESS_STEP:
                channel = steps.argmax()
                warner.warn(
                    "data_scale",
                    f"Channel {channel} of {name} lies around {own['center'][channel]:.6g}, and varies by only "
                    f"{own['scale'][channel]:.3g}. {who} rounds it to 32 bits before it is standardized, which loses "
                    "much of that. Subtract the offset from the data, and train again.",
                    subject=f"rounding {name}",
                )
    return x
