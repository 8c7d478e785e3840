"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence), read from its four IDX files."""

import gzip
import os
from pathlib import Path

import numpy as np


def fashion_mnist(part="train"):
    """Return uint8 images (n, 28, 28) and labels, for the part "train" or "t10k"."""
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} does not exist. Install Debian's dataset-fashion-mnist, or download the four .gz files from "
            "https://github.com/zalandoresearch/fashion-mnist and set FASHION_MNIST_DIR to their folder."
        )

    def read(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8).astype(np.int32)
