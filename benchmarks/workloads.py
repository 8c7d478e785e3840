"""The models and data, described once, with NumPy alone, for every framework to build.

A layer is a dict. Kernels are drawn here, in JAX's layout, so that all contenders start from the same weights.
Every training set ends in a short batch, and every validation set has a batch and a half.
"""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.datasets import fashion_mnist

LR, DECAY, EPSILON = 1e-3, 0.01, 1e-8
RELU, MEAN, FLATTEN = ({"kind": kind} for kind in ("relu", "mean", "flatten"))
_random = np.random.default_rng(0)


@dataclass
class Workload:
    layers: list
    x: np.ndarray
    y: np.ndarray
    batch: int
    epochs: int

    def __post_init__(self):
        held_out = self.batch * 3 // 2
        self.train, self.valid = (self.x[held_out:], self.y[held_out:]), (self.x[:held_out], self.y[:held_out])

    def batches(self, data):
        return [
            tuple(array[start : start + self.batch] for array in data) for start in range(0, len(data[0]), self.batch)
        ]


def kernel(*shape):
    return _random.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[:-1])))


def dense(inputs, outputs):
    return {"kind": "dense", "kernel": kernel(inputs, outputs)}


def conv(inputs, outputs, size, stride=1, padding="SAME", groups=1, bias=True):
    weights = kernel(*size, inputs // groups, outputs)
    return {"kind": "conv", "kernel": weights, "stride": stride, "padding": padding, "groups": groups, "bias": bias}


def norm(width, kind="batch_norm"):
    return {"kind": kind, "width": width}


def pool(size, stride, padding="VALID"):
    return {"kind": "max_pool", "size": size, "stride": stride, "padding": padding}


def residual(main, shortcut=()):
    return {"kind": "residual", "main": main, "shortcut": shortcut}


def conv_norm(inputs, outputs, size, **options):
    return [conv(inputs, outputs, (size, size), bias=False, **options), norm(outputs)]


def synthetic(steps, batch, shape):
    x = _random.standard_normal(((steps + 2) * batch, *shape), np.float32)
    features = x.reshape(len(x), -1, shape[-1]).sum(1)
    return x, (features @ kernel(shape[-1], 10)).argmax(1).astype(np.int32)


def fashion(steps, batch, shape):
    images, labels = (array[: (steps + 2) * batch] for array in fashion_mnist())
    return np.divide(images.reshape(-1, *shape), 255, dtype=np.float32), labels


def tab():
    layers = [dense(32, 64), RELU, dense(64, 64), RELU, dense(64, 10)]
    return Workload(layers, *synthetic(2000, 32, (32,)), batch=32, epochs=4)


def mlp():
    return Workload([dense(784, 256), RELU, dense(256, 10)], *fashion(466, 128, (784,)), batch=128, epochs=4)


def fcn():
    blocks = [[conv(a, b, (size,)), norm(b), RELU] for a, b, size in ((3, 64, 7), (64, 128, 5), (128, 64, 3))]
    layers = [*blocks[0], *blocks[1], *blocks[2], MEAN, dense(64, 10)]
    return Workload(layers, *synthetic(20, 64, (128, 3)), batch=64, epochs=3)


def cnn():
    first, second = ([conv(a, b, (3, 3), padding="VALID"), RELU, pool(2, 2)] for a, b in ((1, 32), (32, 64)))
    return Workload([*first, *second, FLATTEN, dense(1600, 10)], *fashion(12, 128, (28, 28, 1)), batch=128, epochs=3)


def resnet():
    def block(a, b, stride):
        main = [*conv_norm(a, b, 3, stride=stride), RELU, *conv_norm(b, b, 3)]
        return [residual(main, conv_norm(a, b, 1, stride=stride) if stride > 1 else ()), RELU]

    stem = [*conv_norm(1, 32, 3), RELU, pool(3, 2, "SAME")]
    layers = [*stem, *block(32, 32, 1), *block(32, 64, 2), *block(64, 128, 2), MEAN, dense(128, 10)]
    return Workload(layers, *fashion(12, 32, (28, 28, 1)), batch=32, epochs=3)


def depthwise():
    def block(a, b, stride):
        return [*conv_norm(a, a, 3, stride=stride, groups=a), RELU, *conv_norm(a, b, 1), RELU]

    layers = [*conv_norm(1, 32, 3), RELU, *block(32, 32, 1), *block(32, 64, 2), *block(64, 64, 1), MEAN, dense(64, 10)]
    return Workload(layers, *fashion(8, 32, (28, 28, 1)), batch=32, epochs=4)


def gru():
    layers = [{"kind": "gru", "input": kernel(8, 3 * 64), "hidden": kernel(64, 3 * 64)}, MEAN, dense(64, 10)]
    return Workload(layers, *synthetic(64, 64, (48, 8)), batch=64, epochs=3)


def transformer():
    def block():
        attention = {"kind": "attention", "heads": 4, "kernels": [kernel(64, 64) for _ in "qkvo"]}
        mixing = [norm(64, "layer_norm"), dense(64, 256), RELU, dense(256, 64)]
        return [residual([norm(64, "layer_norm"), attention]), residual(mixing)]

    tokens = _random.integers(0, 100, (26 * 32, 48), np.int32)
    layers = [{"kind": "embed", "table": kernel(100, 64) * 10}, *block(), *block(), MEAN, dense(64, 10)]
    return Workload(layers, tokens, tokens.min(1) % 10, batch=32, epochs=3)


WORKLOADS = {build.__name__: build for build in (tab, mlp, fcn, cnn, resnet, depthwise, gru, transformer)}
