"""The devices of a run, and which of them holds what."""

import functools
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fitkit import compat
from fitkit.base.text import some
from fitkit.parallel import arrays as shards
from fitkit.parallel.team import ALONE, Team

OWN_AXIS = "fitkit"
_BATCH_AXES, _MODEL_AXES = ("data", "batch", "fsdp"), ("model", "tensor")


@dataclass(frozen=True)
class Devices:
    """With no mesh, JAX's default device alone: then every sharding is None, and nothing is constrained.

    `mesh` has automatic axes only, which gathering by index needs. `user_mesh` is the user's own, as it was given.
    """

    mesh: Mesh | None = None
    user_mesh: Mesh | None = None
    shard: str = "data"
    team: Team = ALONE

    @property
    def all(self) -> list[Any]:
        return [shards.default_device()] if self.mesh is None else list(self.mesh.devices.flat)

    @property
    def local(self) -> list[Any]:
        return self.all if self.mesh is None else list(self.mesh.local_devices)

    @property
    def is_cpu(self) -> bool:
        return self.local[0].platform == "cpu"

    def memory_in_use(self) -> int | None:
        return (self.local[0].memory_stats() or {}).get("bytes_in_use")

    @functools.cached_property
    def batch_axes(self) -> tuple[str, ...]:
        names = self.mesh.axis_names if self.mesh else ()
        named = tuple(name for name in names if name in _BATCH_AXES)
        return named or tuple(name for name in names if name not in _MODEL_AXES)[:1]

    @functools.cached_property
    def num_batch_shards(self) -> int:
        """Into how many parts a batch is split."""
        return math.prod(self.mesh.shape[name] for name in self.batch_axes) if self.mesh else 1

    def tracing(self) -> AbstractContextManager[Any]:
        """A module's own constraints name axes of the user's mesh."""
        return compat.set_mesh(self.user_mesh and self.mesh)

    def sharding(self, *axes: Any) -> Any:
        return self.mesh and NamedSharding(self.mesh, PartitionSpec(*axes))

    def along(self, axis: int) -> Any:
        return self.sharding(*[None] * axis, self.batch_axes or None)

    def split_rows(self, tree: Any, axis: int = 0) -> Any:
        """Inside a trace. Without this, each device would compute the whole batch."""
        return tree if self.num_batch_shards == 1 else jax.lax.with_sharding_constraint(tree, self.along(axis))

    def for_weight(self, name: str, shape: tuple[int, ...], own: PartitionSpec | None) -> Any:
        """The user's `own` choice; else whole, or under fsdp split along the longest axis that divides evenly."""
        if self.mesh and own is not None and (used := jax.tree.leaves(tuple(own))) and self.mesh.size > 1:
            if missing := [axis for axis in used if axis not in self.mesh.axis_names]:
                raise ValueError(
                    f"The module's {name} is sharded over {some(missing)}, but the trainer's devices have no such "
                    "axis. Pass the module's Mesh as devices=, or leave devices out."
                )
            return self.sharding(*own)
        even = [axis for axis, size in enumerate(shape) if size and size % self.num_batch_shards == 0]
        return self.along(max(even, key=shape.__getitem__)) if self.shard == "fsdp" and even else self.sharding()

    def gathered(self, array: Any, spec: Any) -> Any:
        """Inside a trace, undo fsdp for a weight that is to be used. Left to itself, XLA may gather the batch."""
        if self.shard != "fsdp" or self.num_batch_shards == 1 or spec.sharding.is_fully_replicated:
            return array
        axes = (
            tuple(a for a in jax.tree.leaves(own) if a not in self.batch_axes) or None for own in spec.sharding.spec
        )
        return jax.lax.with_sharding_constraint(array, self.sharding(*axes))

    def to_user_mesh(self, array: jax.Array) -> jax.Array:
        """As the module holds it. A whole copy in each process makes the module usable by one alone."""
        if self.user_mesh is not None:
            return shards.put(array, NamedSharding(self.user_mesh, array.sharding.spec))  # type: ignore[attr-defined]
        return array.addressable_data(0) if self.shard == "data" and not self.team.is_alone else array

    def padded(self, rows: int) -> int:
        """Arrays are sent in equal parts. The program cuts the spare rows off before anything reads them."""
        return -(-rows // self.num_batch_shards) * self.num_batch_shards

    @functools.cached_property
    def _own_parts(self) -> list[int]:
        places = (
            self.along(0).addressable_devices_indices_map((self.num_batch_shards,)).values()
            if self.mesh
            else [[slice(0)]]
        )
        return sorted({index[0].start or 0 for index in places})

    def own_rows(self, rows: int) -> np.ndarray:
        """The places in a padded batch that go to this process's devices."""
        size = self.padded(rows) // self.num_batch_shards
        return (size * np.array(self._own_parts)[:, None] + np.arange(size)).ravel()

    def share_of(self, batch: Any) -> Any:
        """This process's rows of each array, or of row numbers."""

        def share(array: np.ndarray) -> np.ndarray:
            is_all = len(self._own_parts) == self.num_batch_shards and len(array) % self.num_batch_shards == 0
            return array if is_all else np.take(array, self.own_rows(len(array)), 0, mode="clip")

        return batch if self.num_batch_shards == 1 else jax.tree.map(share, batch)

    def sent(self, spec: jax.ShapeDtypeStruct, axis: int = 0) -> jax.ShapeDtypeStruct:
        """How an array of rows arrives in a program."""
        shape = (*spec.shape[:axis], self.padded(spec.shape[axis]), *spec.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=self.along(axis))

    def send(self, shares: Any, axis: int = 0) -> Any:
        """Join the processes' shares into arrays on the devices. None crosses the network."""

        def join(share: np.ndarray) -> jax.Array:
            shape = list(share.shape)
            shape[axis] = shape[axis] // len(self._own_parts) * self.num_batch_shards
            return jax.make_array_from_process_local_data(self.along(axis), share, tuple(shape))

        return shares if self.mesh is None else jax.tree.map(join, shares)


def without_spare_rows(batch: Any, specs: Any) -> Any:
    return jax.tree.map(lambda array, spec: array if len(array) == len(spec) else array[: len(spec)], batch, specs)
