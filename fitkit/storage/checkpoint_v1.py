"""Reading the arrays of a version 1 checkpoint, which Orbax wrote.

They are read with TensorStore, the library under Orbax. Orbax itself takes a path for a glob pattern, and so cannot
open what it wrote into a folder such as "hidden=[64, 32]".
"""

from pathlib import Path

import numpy as np

# An array of at least this size has an entry of its own, named by its index. The others are joined in "small".
_MIN_BYTES_FOR_OWN_ENTRY = 1 << 20


def read_buffers(checkpoint: Path, sizes: list[int]) -> list[np.ndarray]:
    """Return the bytes of each array, given their sizes."""
    import tensorstore

    def read_entry(name: str) -> np.ndarray:
        folder = {"driver": "file", "path": f"{checkpoint}/arrays/ocdbt.process_0/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": folder, "path": name}}
        return tensorstore.open(spec, read=True).result().read().result()

    small = read_entry("small")
    buffers = []
    offset = 0
    for index, size in enumerate(sizes):
        if size >= _MIN_BYTES_FOR_OWN_ENTRY:
            buffers.append(read_entry(str(index)))
        else:
            buffers.append(small[offset : offset + size].copy())
            offset += size
    return buffers
