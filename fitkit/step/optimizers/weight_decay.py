"""Which parameters the weight decay of a named optimizer shrinks."""

import re
from collections.abc import Mapping

from fitkit.adapters.base import Path

# The last word of a name, as in "bias", "query_bias" and the "kernel/scale" of Linen's WeightNorm.
_SPARED_NAME = re.compile(r"(^|[_/])(bias|biases|scale|negative_slope)$", re.IGNORECASE)
# A type or a name of a layer, such as "RMSNorm", "input_layernorm" or "LayerNorm_0". The other two kinds hold kernels.
_NORMALISATION = re.compile(r"(?<!weight)(?<!weight_)(?<!spectral)(?<!spectral_)norm(_?\d+d?)?$", re.IGNORECASE)
_NAMES_IN_A_NORMALISATION = {"weight", "w", "gain", "g", "gamma", "beta", "b", "offset", "shift"}


def is_decayed(path: Path, shape: tuple[int, ...], layer_types: Mapping[Path, str]) -> bool:
    """Return True for a matrix, a kernel or an embedding, and False for a bias or a normalisation's scale.

    The number of axes alone cannot tell: attention's biases have one for the heads, and scanned layers add one to all.

    Args:
        path: The path of the parameter.
        shape: Its shape.
        layer_types: The name of the type of each layer that is known, by its path.
    """
    if len(shape) < 2:
        return False
    layer = path[:-1]
    name = next((key for key in reversed(path) if isinstance(key, str)), "")  # A list of biases has numbers for keys.
    if _SPARED_NAME.search(name):
        return False
    descriptions = [layer_types.get(layer, ""), *map(str, layer[-1:])]
    is_in_a_normalisation = any(_NORMALISATION.search(text) for text in descriptions)
    return not (is_in_a_normalisation and name.lower() in _NAMES_IN_A_NORMALISATION)
