"""Passing bytes among processes, over the same collectives that carry the gradients."""

import functools
import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fitkit import compat
from fitkit.parallel.codec import decode, dtype_from, dtype_name, encode

_BYTES_PER_BROADCAST = 1 << 24


@functools.cache
def _gatherer(size: int) -> tuple[Any, NamedSharding, list[int]]:
    """A training call needs several exchanges, and `process_allgather` takes a few times as long as this."""
    devices = jax.devices()
    mesh = Mesh(np.array(devices), ("devices",))
    lines, whole = NamedSharding(mesh, PartitionSpec("devices")), NamedSharding(mesh, PartitionSpec())
    with compat.set_mesh(None), jax.disable_jit(False):
        gather = jax.jit(lambda table: table, in_shardings=lines, out_shardings=whole)
        compiled = gather.lower(jax.ShapeDtypeStruct((len(devices), size), np.uint8)).compile()
    owners = [device.process_index for device in devices]
    return compiled, lines, [owners.index(process) for process in range(jax.process_count())]


def wait_for_all() -> None:
    """At the coordinator. The first collective would give a process that is still loading data only 30 seconds."""
    with multihost_utils.live_devices(jax.devices()):
        pass


def all_gather(data: bytes, size: int) -> list[bytes]:
    """Each process's data, filled up with zeros to a `size` that is the same for all."""
    compiled, lines, firsts = _gatherer(size)
    line = np.frombuffer(data.ljust(size, b"\0"), np.uint8)[None]
    table = np.asarray(compiled(jax.make_array_from_callback((jax.device_count(), size), lines, lambda _: line)))
    return [table[first].tobytes() for first in firsts]


def broadcast(data: bytes, size: int) -> bytes:
    """Process 0's data, of which all know the size."""
    step, received = min(_BYTES_PER_BROADCAST, room_for(size)), bytearray()
    for start in range(0, size, step):
        piece = np.frombuffer(data[start : start + step].ljust(step, b"\0"), np.uint32)
        received += multihost_utils.broadcast_one_to_all(piece).tobytes()
    return bytes(received[:size])


def room_for(size: int) -> int:
    """Each size is compiled once, so there are few."""
    return max(4096, 1 << (size - 1).bit_length())


def pack(value: Any) -> bytes:
    """Whatever a checkpoint can hold."""
    arrays: list[np.ndarray] = []
    state = encode(value, arrays)
    head = json.dumps([state, [[dtype_name(array.dtype), array.shape] for array in arrays]])
    return b"".join([head.encode(), b"\n", *(array.tobytes() for array in arrays)])


def unpack(data: bytes) -> Any:
    offset = data.index(b"\n") + 1
    (state, layout), arrays = json.loads(data[:offset]), []
    for name, shape in layout:
        arrays.append(np.frombuffer(data, dtype_from(name), int(np.prod(shape)), offset).reshape(shape))
        offset += arrays[-1].nbytes
    return decode(state, arrays)
