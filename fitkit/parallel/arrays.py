"""Arrays that may be split among devices, some of which belong to other processes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_split(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_fully_replicated


def default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def local_parts(array: Any) -> list[np.ndarray]:
    """What this process holds of an array."""
    return [np.asarray(shard.data) for shard in array.addressable_shards] if is_split(array) else [np.asarray(array)]


def is_finite(array: Any) -> bool:
    """As far as this process holds it."""
    is_float = jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)
    return not is_float or all(np.isfinite(part).all() for part in local_parts(array))


def to_host(value: Any) -> np.ndarray:
    """A copy, since the original may be donated or changed. If other processes hold parts, they must call this too."""
    value = jax.random.key_data(value) if is_key(value) else value
    if is_split(value) and not value.is_fully_addressable:
        value = multihost_utils.process_allgather(value, tiled=True)
    return np.array(value, order="C")


def map_parts(function: Callable[..., np.ndarray], *arrays: jax.Array) -> jax.Array:
    """Apply an elementwise NumPy function to arrays of one sharding. Unlike `jnp`, this compiles nothing."""
    first = arrays[0]
    if not first.committed:
        return jax.device_put(function(*map(np.asarray, arrays)), may_alias=False)
    by_device = zip(*(array.addressable_shards for array in arrays), strict=True)
    parts = [jax.device_put(function(*(np.asarray(s.data) for s in own)), own[0].device) for own in by_device]
    return jax.make_array_from_single_device_arrays(first.shape, first.sharding, parts)


def put(value: Any, sharding: Any, *, copy: bool = False) -> jax.Array:
    """With no sharding, on the default device. Only a `copy` may be donated."""
    if is_key(value) and sharding is not None:
        return jax.random.wrap_key_data(
            put(jax.random.key_data(value), sharding, copy=copy), impl=jax.random.key_impl(value)
        )
    if not isinstance(value, jax.Array):
        host = np.asarray(value)
        if sharding is None:
            return jax.device_put(np.array(host))
        return jax.make_array_from_callback(host.shape, sharding, lambda index: np.array(host[index]))
    if sharding is None:
        if value.sharding.device_set != {default_device()}:
            return put(to_host(value), None) if not is_key(value) else jax.device_put(value, default_device())
        return jax.device_put(value, may_alias=False) if copy else value
    if not value.sharding.is_equivalent_to(sharding, value.ndim):
        return put(to_host(value), sharding)
    parts = [jax.device_put(shard.data, may_alias=not copy) for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, sharding, parts)


def sharding_of(value: Any) -> Any:
    """None for a value that nobody has placed."""
    return value.sharding if isinstance(value, jax.Array) and value.committed else None


def copied(arrays: Any) -> Any:
    """Copy each where it is. Unlike `jnp.copy`, this compiles nothing."""
    return jax.tree.map(lambda array: put(array, sharding_of(array), copy=True), arrays)
