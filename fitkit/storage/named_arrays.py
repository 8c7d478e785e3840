"""What can be told about a model's arrays from their dotted names and their types, without the model."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np

from fitkit.base.jsontext import JsonValue
from fitkit.base.trees import Leaf

# What loading needs to know beyond the named arrays, as JSON. docs/formats.md has the fields.
Layout: TypeAlias = Mapping[str, JsonValue]


def dtype_of(leaf: Leaf) -> np.dtype:
    """Return the dtype in which JAX would compute with this array or Python number."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return jax.dtypes.canonicalize_dtype(dtype)


def describe(leaf: Leaf) -> str:
    """Return the dtype and the shape, as in "float32 (8, 3)". For a random key, they are those of its raw data."""
    if hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # It may be abstract.
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    return f"{dtype_of(leaf)} {np.shape(leaf)}"


def owner_of(name: str) -> str:
    """Return the name of the layer that holds an array: "layers.0" for "layers.0.kernel"."""
    return name.rpartition(".")[0]


def key_of(name: str) -> str:
    """Return the name of an array within its layer: "kernel" for "layers.0.kernel"."""
    return name.rpartition(".")[2]


def stream_names(arrays: Mapping[str, Leaf]) -> set[str]:
    """Return the names that look like a random stream's: an unsigned "key" and "count" with one owner."""

    def is_unsigned(name: str) -> bool:
        return name in arrays and describe(arrays[name]).startswith("uint32")

    found = set()
    for name in arrays:
        pair = (f"{owner_of(name)}.key", f"{owner_of(name)}.count")
        if name in pair and all(map(is_unsigned, pair)):
            found.add(name)
    return found
