"""How each array of a module, and of its optimizer, is sharded over the devices."""

import math
from typing import Protocol

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from fitkit.base.text import short_list
from fitkit.base.trees import PyTree
from fitkit.errors import warn
from fitkit.parallel.arrays import copied_to_default_device, is_sharded, put, sharding_of
from fitkit.parallel.choosing import is_user_mesh
from fitkit.parallel.devices import Devices

_LEAST_BYTES_TO_WARN_OF = 1 << 22


class WeightLayout(Protocol):
    """What is known about a model's arrays without their values. The lists go by the leaves of `weights`."""

    @property
    def weights(self) -> PyTree:
        """A pytree with the shape and dtype of each array."""

    @property
    def names(self) -> list[str]:
        """The dotted path of each array."""

    @property
    def partition_specs(self) -> list[PartitionSpec | None]:
        """The mesh axes that the user annotated each array with, if any."""


def weight_specs(devices: Devices, layout: WeightLayout, weights: PyTree) -> PyTree:
    """Return the shape, dtype and sharding that each of the weights is to have on these devices."""
    if devices.mesh is None:
        return layout.weights
    arrays, tree = jax.tree.flatten(weights)
    specs = []
    for name, annotation, array in zip(layout.names, layout.partition_specs, arrays, strict=True):
        chosen = _chosen_by_the_user(devices, annotation, array)
        specs.append(_with_sharding(array, devices.for_weight(name, array.shape, chosen)))
    return jax.tree.unflatten(tree, specs)


def state_specs(devices: Devices, state: PyTree, params: PyTree) -> list[jax.ShapeDtypeStruct]:
    """Return the shape, dtype and sharding of each leaf of an optimizer's state, given those of the parameters.

    A leaf whose path ends with a parameter's path, and that has its shape, is sharded as that parameter is. Adam's
    moments are such leaves.
    """
    params_by_path = dict(jax.tree.leaves_with_path(params))
    specs = []
    for path, leaf in jax.tree.leaves_with_path(state):
        suffixes = (path[start:] for start in range(len(path)))
        param = next((params_by_path[suffix] for suffix in suffixes if suffix in params_by_path), None)
        if param is not None and param.shape == leaf.shape:
            sharding = param.sharding
        else:
            sharding = devices.for_weight("", leaf.shape, None)
        specs.append(_with_sharding(leaf, sharding))
    return specs


def placed(arrays: PyTree, specs: PyTree, *, copy: bool = False) -> PyTree:
    """Return each array with the sharding of its spec. Only with `copy` may the results be donated."""
    if copy and all(spec.sharding is None for spec in jax.tree.leaves(specs)):
        return copied_to_default_device(arrays)
    return jax.tree.map(lambda array, spec: put(array, spec.sharding, copy=copy), arrays, specs)


def warn_if_left_whole(devices: Devices, layout: WeightLayout, specs: PyTree) -> None:
    """Warn if fsdp leaves so many bytes replicated that it saves much less memory than the user expects."""
    shards = devices.num_batch_shards
    if devices.shard != "fsdp" or shards == 1:
        return
    by_name = dict(zip(layout.names, jax.tree.leaves(specs), strict=True))
    sizes = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in by_name.items()}
    replicated = [name for name, spec in by_name.items() if spec.sharding.is_fully_replicated]
    replicated_bytes = sum(sizes[name] for name in replicated)
    if replicated_bytes > max(_LEAST_BYTES_TO_WARN_OF, sum(sizes.values()) / shards):
        largest_first = sorted(replicated, key=lambda name: sizes[name])[::-1]
        warn(
            f"Under fsdp every device still holds all of {short_list(largest_first, 3)}, "
            f"{replicated_bytes / 1e6:.0f} MB, since none of their axes divides by {shards}. "
            "Round a width up to a multiple."
        )


def _chosen_by_the_user(devices: Devices, annotation: PartitionSpec | None, array: jax.Array) -> PartitionSpec | None:
    """Return how the user has sharded an array, or else how they annotated it for their mesh, or else None."""
    sharding = sharding_of(array)
    if is_sharded(array) and isinstance(sharding, NamedSharding) and is_user_mesh(sharding.mesh):
        return sharding.spec
    return None if devices.user_mesh is None else annotation


def _with_sharding(like: jax.Array | jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
