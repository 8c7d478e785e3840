"""Turning a user's `devices=` argument, or the placement of a module's arrays, into `Devices`."""

from collections.abc import Iterable
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from fitkit.base.arguments import known_name, whole_number
from fitkit.base.text import counted, short_list
from fitkit.parallel.arrays import Device, default_device, is_sharded, sharding_of
from fitkit.parallel.devices import OWN_AXIS, Devices
from fitkit.parallel.team import ALONE, everyone

DeviceChoice: TypeAlias = int | Device | Iterable[Device] | Mesh | None


def choose_devices(devices: DeviceChoice, shard: str, arrays: list[jax.Array]) -> Devices:
    """Return the devices that a trainer is to use.

    Args:
        devices: A count, a device, a list of devices, or a Mesh. With None it is the first of these that there is: the
            mesh on which the user placed the module, JAX's current mesh, a default device that was set, all devices.
        shard: "data" or "fsdp".
        arrays: The module's arrays.
    """
    shard = known_name("value of shard", shard, ("data", "fsdp"))
    module_mesh = next((mesh for mesh in _meshes_of(arrays) if is_user_mesh(mesh)), None)
    if devices is None:
        devices = module_mesh or _default_choice()
    if isinstance(devices, Mesh):
        return _on_mesh(devices, shard)
    listed = _as_list(devices)
    if module_mesh and set(listed) == set(module_mesh.devices.flat):
        return _on_mesh(module_mesh, shard)
    return _on_mesh(Mesh(np.array(listed), (OWN_AXIS,)), shard)


def devices_of(arrays: list[jax.Array]) -> Devices:
    """Return the devices that hold a module's arrays, so that it can run without moving them."""
    meshes = _meshes_of(arrays)
    if not meshes:
        return Devices()
    is_fsdp = not is_user_mesh(meshes[0]) and any(is_sharded(array) for array in arrays)
    return _on_mesh(meshes[0], "fsdp" if is_fsdp else "data")


def is_user_mesh(mesh: Mesh | jax.sharding.AbstractMesh) -> bool:
    """Return whether a mesh was built by the user, and not by fitkit."""
    return mesh.axis_names != (OWN_AXIS,)


def _default_choice() -> Mesh | list[Device]:
    current = jax.sharding.get_mesh()
    if not current.empty:
        return current
    if jax.config.values["jax_default_device"]:
        return [default_device()]
    return jax.devices()


def _meshes_of(arrays: list[jax.Array]) -> list[Mesh]:
    """Return the mesh of each array that has one. Those of sharded arrays come first."""
    shardings = [sharding_of(array) for array in sorted(arrays, key=is_sharded, reverse=True)]
    return [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]  # type: ignore[misc]


def _as_list(devices: DeviceChoice) -> list[Device]:
    if isinstance(devices, jax.Device):
        return [devices]
    if isinstance(devices, str) or not isinstance(devices, Iterable | int | np.integer):
        raise TypeError(f"devices is {devices!r}, but it must be a count, a list from jax.devices(), or a Mesh.")
    if not isinstance(devices, Iterable):
        return _first_devices(whole_number("devices", devices))
    listed = list(devices)
    are_devices = all(isinstance(device, jax.Device) for device in listed)
    if not listed or not are_devices or len(set(listed)) < len(listed):
        raise ValueError(
            f"devices is [{short_list(listed)}], but it must list distinct devices, as jax.devices()[:2] does."
        )
    return listed


def _first_devices(count: int) -> list[Device]:
    """Return `count` devices, the same number from each process."""
    found = jax.devices()
    processes = jax.process_count()
    if count > len(found):
        raise ValueError(
            f"devices is {count}, but JAX finds {counted(len(found), 'device')}: {short_list(found)}. Lower it; or, "
            f'to try it out on the CPU, call jax.config.update("jax_num_cpu_devices", {count}) before anything else.'
        )
    if count % processes:
        raise ValueError(
            f"devices is {count}, which {processes} processes cannot share equally. Give a multiple of {processes}; "
            "or, for each process to train on its own, devices=jax.local_devices()."
        )
    chosen = []
    for process in range(processes):
        own = [device for device in found if device.process_index == process]
        chosen += own[: count // processes]
    return chosen


def _on_mesh(mesh: Mesh, shard: str) -> Devices:
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise ValueError(
            f"The devices belong to the processes {short_list(sorted(processes))}, and this is process "
            f"{jax.process_index()} of {jax.process_count()}. Choose devices of all processes, or of this one only."
        )
    if not is_user_mesh(mesh) and list(mesh.devices.flat) == [default_device()]:
        return Devices()
    return Devices(
        mesh=Mesh(mesh.devices, mesh.axis_names),  # A new Mesh has automatic axes, whatever the user's has.
        user_mesh=mesh if is_user_mesh(mesh) else None,
        shard=shard,
        team=everyone() if len(processes) > 1 else ALONE,
    )
