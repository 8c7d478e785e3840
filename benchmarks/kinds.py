"""The time of an epoch for the same network as an NNX module, an Equinox module and a plain function.

The kinds take turns, epoch by epoch, and each ratio is the median over those turns. The convolutional network is also
timed without the CPU rewrites, which shows whether they reach Equinox's mapped convolutions and pooling.
"""

import argparse
import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fitkit as fk

KEYS = jax.random.split(jax.random.key(0), 3)
DROPOUT = 0.1


def layers_like(**shapes):
    return {
        name: {"w": jax.random.normal(key, shape) / np.prod(shape[:-1]) ** 0.5, "b": jnp.zeros(shape[-1])}
        for key, (name, shape) in zip(KEYS, shapes.items(), strict=True)
    }


def mlps():
    def apply(params, x, train, key):
        for name in ("first", "second"):
            x = jax.nn.relu(x @ params[name]["w"] + params[name]["b"])
        if train:
            x = jnp.where(jax.random.bernoulli(key, 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0)
        return x @ params["head"]["w"] + params["head"]["b"]

    rngs = nnx.Rngs(0)
    relu = eqx.nn.Lambda(jax.nn.relu)
    in_nnx = [nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 128, rngs=rngs), nnx.relu]
    in_equinox = [eqx.nn.Linear(64, 128, key=KEYS[0]), relu, eqx.nn.Linear(128, 128, key=KEYS[1]), relu]
    return {
        "nnx": nnx.Sequential(*in_nnx, nnx.Dropout(DROPOUT, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)),
        "equinox": eqx.nn.Sequential([*in_equinox, eqx.nn.Dropout(DROPOUT), eqx.nn.Linear(128, 10, key=KEYS[2])]),
        "functional": fk.Functional(apply, layers_like(first=(64, 128), second=(128, 128), head=(128, 10))),
    }


def cnns():
    def pool(x):
        return nnx.max_pool(jax.nn.relu(x), (2, 2), (2, 2))

    def flatten(x):
        return x.reshape(len(x), -1)

    def apply(params, x):
        for name in ("first", "second"):
            x = jax.lax.conv_general_dilated(x, params[name]["w"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = pool(x + params[name]["b"])
        return flatten(x) @ params["head"]["w"] + params["head"]["b"]

    rngs = nnx.Rngs(0)
    features = 32 * 7 * 7
    in_nnx = [nnx.Conv(1, 16, (3, 3), rngs=rngs), pool, nnx.Conv(16, 32, (3, 3), rngs=rngs), pool, flatten]
    pooling = [eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(2, 2)]
    in_equinox = [eqx.nn.Conv2d(1, 16, 3, padding=1, key=KEYS[0]), *pooling]
    in_equinox += [eqx.nn.Conv2d(16, 32, 3, padding=1, key=KEYS[1]), *pooling, eqx.nn.Lambda(jnp.ravel)]
    params = layers_like(first=(3, 3, 1, 16), second=(3, 3, 16, 32), head=(features, 10))
    return {
        "nnx": nnx.Sequential(*in_nnx, nnx.Linear(features, 10, rngs=rngs)),
        "equinox": eqx.nn.Sequential([*in_equinox, eqx.nn.Linear(features, 10, key=KEYS[2])]),
        "functional": fk.Functional(apply, params),
    }


def compare(title, modules, shape, turns, **options):
    generator = np.random.default_rng(0)
    x = generator.normal(size=shape).astype(np.float32)
    y = generator.integers(0, 10, len(x))
    trainers = {}
    for name, module in modules.items():
        inputs = np.moveaxis(x, -1, 1).copy() if name == "equinox" else x  # Equinox has the channels first.
        model = fk.compile(module, loss="cross_entropy", **options)
        trainers[name] = fk.Trainer(model, (inputs, y), batch_size=64, progress=False)

    seconds = {name: [] for name in trainers}
    for _ in range(turns):
        for name, trainer in trainers.items():
            trainer.fit(2, callbacks=[SecondEpoch(seconds[name])])
    for name, own in seconds.items():
        ratio = statistics.median(np.divide(own, seconds["nnx"]))
        print(f"{title:18} {name:11} {statistics.median(own) * 1e3:7.1f} ms an epoch  {ratio:.2f} of NNX's", flush=True)


class SecondEpoch(fk.Callback):
    """Notes the time from the end of a fit's first epoch, which may have compiled, to the end of its second."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.ends = []

    def on_epoch_end(self, run, scores):
        self.ends.append(time.perf_counter())
        if len(self.ends) == 2:
            self.seconds.append(self.ends[1] - self.ends[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    compare("mlp", mlps(), (16384, 64), turns)
    compare("cnn", cnns(), (1024, 28, 28, 1), turns)
    compare("cnn, no rewrites", cnns(), (1024, 28, 28, 1), max(1, turns // 3), rewrite_ops=False)
