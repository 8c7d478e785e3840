"""Where each of a module's arrays, and of the optimizer's, lies among the devices."""

import math
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from fitkit import compat
from fitkit.adapters.filters import dotted
from fitkit.adapters.nnx import Blueprint, Weights
from fitkit.base.text import some
from fitkit.errors import warn
from fitkit.parallel import arrays as shards
from fitkit.parallel.devices import OWN_AXIS, Devices

_LEAST_BYTES_TO_MENTION = 1 << 22


def _on(spec: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)


def _chosen_by_the_user(devices: Devices, variable: Any, array: Any) -> PartitionSpec | None:
    sharding = shards.sharding_of(array)
    if shards.is_split(array) and isinstance(sharding, NamedSharding) and sharding.mesh.axis_names != (OWN_AXIS,):
        return sharding.spec
    is_annotated = devices.user_mesh and compat.has_sharding_annotation(variable)
    return jax.tree.leaves(nnx.get_partition_spec(variable))[0] if is_annotated else None


def weight_specs(devices: Devices, blueprint: Blueprint, weights: Weights) -> Weights:
    """The blueprint's, each with its sharding."""
    if devices.mesh is None:
        return blueprint.weights
    arrays, layout = jax.tree.flatten(weights)
    specs = [
        _on(array, devices.for_weight(dotted(path), array.shape, _chosen_by_the_user(devices, variable, array)))
        for (path, variable), array in zip(blueprint.owners, arrays, strict=True)
    ]
    return jax.tree.unflatten(layout, specs)


def state_specs(devices: Devices, state: Any, params: Any) -> list[jax.ShapeDtypeStruct]:
    """An array whose path ends with a parameter's, and that has its shape, lies as that parameter does."""
    by_path = dict(jax.tree.leaves_with_path(params))

    def sharding(path: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        own = next((by_path[path[start:]] for start in range(len(path)) if path[start:] in by_path), None)
        return own.sharding if own is not None and own.shape == shape else devices.for_weight("", shape, None)

    return [_on(leaf, sharding(path, leaf.shape)) for path, leaf in jax.tree.leaves_with_path(state)]


def placed(arrays: Any, specs: Any, *, copy: bool = False) -> Any:
    return jax.tree.map(lambda array, spec: shards.put(array, spec.sharding, copy=copy), arrays, specs)


def warn_if_left_whole(devices: Devices, blueprint: Blueprint, specs: Weights) -> None:
    if devices.shard != "fsdp" or devices.num_batch_shards == 1:
        return
    pairs = list(zip(blueprint.owners, jax.tree.leaves(specs), strict=True))
    sizes = {dotted(path): math.prod(spec.shape) * spec.dtype.itemsize for (path, _), spec in pairs}
    whole = [dotted(path) for (path, _), spec in pairs if spec.sharding.is_fully_replicated]
    if (size := sum(map(sizes.__getitem__, whole))) > max(
        _LEAST_BYTES_TO_MENTION, sum(sizes.values()) / devices.num_batch_shards
    ):
        warn(
            f"Under fsdp every device still holds all of {some(sorted(whole, key=sizes.__getitem__)[::-1], 3)}, "
            f"{size / 1e6:.0f} MB, since none of their axes divides by {devices.num_batch_shards}. Round a width up to a multiple."
        )
