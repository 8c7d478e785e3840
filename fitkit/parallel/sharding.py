"""Where each of a module's arrays, and of the optimizer's, lies among the devices."""

import math
from typing import Any, Protocol

import jax
from jax.sharding import NamedSharding, PartitionSpec

from fitkit.base.text import some
from fitkit.errors import warn
from fitkit.parallel import arrays as shards
from fitkit.parallel.devices import OWN_AXIS, Devices

_LEAST_BYTES_TO_MENTION = 1 << 22


class WeightLayout(Protocol):
    """What is known about a model's arrays without their values. The lists go by the leaves of `weights`."""

    @property
    def weights(self) -> Any:
        """A pytree with the shape and dtype of each array."""

    @property
    def names(self) -> list[str]:
        """The dotted path of each array."""

    @property
    def partition_specs(self) -> list[PartitionSpec | None]:
        """The mesh axes that the user annotated each array with, if any."""


def _on(spec: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)


def _chosen_by_the_user(devices: Devices, annotation: PartitionSpec | None, array: Any) -> PartitionSpec | None:
    sharding = shards.sharding_of(array)
    if shards.is_split(array) and isinstance(sharding, NamedSharding) and sharding.mesh.axis_names != (OWN_AXIS,):
        return sharding.spec
    return annotation if devices.user_mesh else None


def weight_specs(devices: Devices, blueprint: WeightLayout, weights: Any) -> Any:
    """The blueprint's, each with its sharding."""
    if devices.mesh is None:
        return blueprint.weights
    arrays, layout = jax.tree.flatten(weights)
    specs = [
        _on(array, devices.for_weight(name, array.shape, _chosen_by_the_user(devices, annotation, array)))
        for name, annotation, array in zip(blueprint.names, blueprint.partition_specs, arrays, strict=True)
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


def warn_if_left_whole(devices: Devices, blueprint: WeightLayout, specs: Any) -> None:
    if devices.shard != "fsdp" or devices.num_batch_shards == 1:
        return
    pairs = list(zip(blueprint.names, jax.tree.leaves(specs), strict=True))
    sizes = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in pairs}
    whole = [name for name, spec in pairs if spec.sharding.is_fully_replicated]
    if (size := sum(map(sizes.__getitem__, whole))) > max(
        _LEAST_BYTES_TO_MENTION, sum(sizes.values()) / devices.num_batch_shards
    ):
        warn(
            f"Under fsdp every device still holds all of {some(sorted(whole, key=sizes.__getitem__)[::-1], 3)}, "
            f"{size / 1e6:.0f} MB, since none of their axes divides by {devices.num_batch_shards}. Round a width up to a multiple."
        )
