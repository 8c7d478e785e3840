"""What `devices=` means, and where a module is now."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from fitkit.base.arguments import known_name, whole_number
from fitkit.base.text import counted, some
from fitkit.parallel import arrays as shards
from fitkit.parallel.devices import OWN_AXIS, Devices
from fitkit.parallel.team import ALONE, everyone


def choose_devices(devices: Any, shard: str, arrays: list[Any]) -> Devices:
    shard = known_name("value of shard", shard, ("data", "fsdp"))
    own = next((mesh for mesh in _meshes_of(arrays) if mesh.axis_names != (OWN_AXIS,)), None)
    if devices is None:
        current = jax.sharding.get_mesh()
        everything = [shards.default_device()] if jax.config.values["jax_default_device"] else jax.devices()
        devices = own or (everything if current.empty else current)
    if isinstance(devices, Mesh):
        return _on(devices, shard)
    listed = _listed(devices)
    return _on(own if own and set(listed) == set(own.devices.flat) else Mesh(np.array(listed), (OWN_AXIS,)), shard)


def devices_of(arrays: list[Any]) -> Devices:
    """Those that hold the module's arrays, with nothing to be moved."""
    if not (meshes := _meshes_of(arrays)):
        return Devices()
    is_split = meshes[0].axis_names == (OWN_AXIS,) and any(map(shards.is_split, arrays))
    return _on(meshes[0], "fsdp" if is_split else "data")


def _meshes_of(arrays: list[Any]) -> list[Mesh]:
    """Those of the arrays that are split come first."""
    leaves = sorted(arrays, key=shards.is_split, reverse=True)
    return [own.mesh for own in map(shards.sharding_of, leaves) if isinstance(own, NamedSharding)]  # type: ignore[misc]


def _listed(devices: Any) -> list[Any]:
    if isinstance(devices, jax.Device):
        return [devices]
    if isinstance(devices, str) or not isinstance(devices, Iterable | int | np.integer):
        raise TypeError(f"devices is {devices!r}, but it must be a count, a list from jax.devices(), or a Mesh.")
    if not isinstance(devices, Iterable):
        return _first(whole_number("devices", devices))
    listed = list(devices)
    if not listed or not all(isinstance(device, jax.Device) for device in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"devices is [{some(listed)}], but it must list distinct devices, as jax.devices()[:2] does.")
    return listed


def _first(count: int) -> list[Any]:
    """The same number from each process."""
    found, processes = jax.devices(), jax.process_count()
    if count > len(found):
        raise ValueError(
            f"devices is {count}, but JAX finds {counted(len(found), 'device')}: {some(found)}. Lower it; or, to try "
            f'it out on the CPU, call jax.config.update("jax_num_cpu_devices", {count}) before anything else.'
        )
    if count % processes:
        raise ValueError(
            f"devices is {count}, which {processes} processes cannot share equally. Give a multiple of {processes}; "
            "or, for each process to train on its own, devices=jax.local_devices()."
        )
    each = ([device for device in found if device.process_index == process] for process in range(processes))
    return [device for own in each for device in own[: count // processes]]


def _on(mesh: Mesh, shard: str) -> Devices:
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise ValueError(
            f"The devices belong to the processes {some(sorted(processes))}, and this is process "
            f"{jax.process_index()} of {jax.process_count()}. Choose devices of all processes, or of this one only."
        )
    home = None if mesh.axis_names == (OWN_AXIS,) else mesh
    if home is None and list(mesh.devices.flat) == [shards.default_device()]:
        return Devices()
    return Devices(Mesh(mesh.devices, mesh.axis_names), home, shard, everyone() if len(processes) > 1 else ALONE)
