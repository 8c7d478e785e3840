"""Nested Python values as JSON plus a list of arrays. No pickle."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fitkit.base.scores import score_to_json
from fitkit.parallel.arrays import is_key, to_host


def dtype_name(dtype: np.dtype) -> str:
    """Return a name that `dtype_from` reads. NumPy's own codes cannot tell bfloat16 or float8 from raw bytes."""
    return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str


def dtype_from(name: str) -> np.dtype:
    # Version 1 of the checkpoint has NumPy's code for this type, which NumPy cannot read back.
    return jax.numpy.dtype("float8_e5m2" if name == "<f1" else name)


def _is_storable_array(value: Any) -> bool:
    """Arrays of objects, of records and of strings of varying length are more than their bytes."""
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject and value.dtype.names is None
    return isinstance(value, jax.Array)


def encode(value: Any, arrays: list[np.ndarray], where: str = "the state") -> Any:
    """Return JSON in which each object has one key that names a type. Arrays are appended to `arrays`."""
    if _is_storable_array(value):
        arrays.append(to_host(value))
        if is_key(value):
            return {"key": [len(arrays) - 1, str(jax.random.key_impl(value))]}  # type: ignore[arg-type]
        kind = "jax" if isinstance(value, jax.Array) else "scalar" if isinstance(value, np.generic) else "array"
        return {kind: len(arrays) - 1}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": score_to_json(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list) or type(value) is tuple:
        items = [encode(item, arrays, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[encode(k, arrays, where), encode(v, arrays, f"{where}[{k!r}]")] for k, v in value.items()]}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use None, numbers, strings, bytes and "
        "arrays, in lists, tuples and dicts; for a module's state, nnx.to_pure_dict(state)."
    )


def decode(value: Any, arrays: list[np.ndarray], put: Callable[[np.ndarray], Any] = jax.device_put) -> Any:
    """`put` makes what was a JAX array."""
    match value:
        case list():
            return [decode(item, arrays, put) for item in value]
        case {"dict": pairs}:
            return dict(decode(pairs, arrays, put))
        case {"tuple": items}:
            return tuple(decode(items, arrays, put))
        case {"float": number}:
            return float(number)
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": index}:
            return arrays[index]
        case {"scalar": index}:
            return arrays[index][()]
        case {"jax": index}:
            return put(arrays[index])
        case {"key": [index, kind]}:
            return jax.random.wrap_key_data(arrays[index], impl=kind)
    return value


def stored_names(names: Mapping[str, Any], only: str) -> Any:
    """Class or column names by array; as a plain list if they are those of `only`, the whole of "x" or "y"."""
    return dict(names) if names.keys() - {only} else names.get(only)


def names_from(stored: Any, only: str) -> dict[str, tuple[Any, ...]]:
    return {
        name: tuple(names) for name, names in (stored if isinstance(stored, dict) else {only: stored}).items() if names
    }
