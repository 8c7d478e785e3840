"""Each CPU rewrite against the untouched operation: value and gradients, interleaved in one process."""

import statistics
import time

import jax
import numpy as np
from flax import nnx
from jax import lax
from jax.extend import core

from fitkit.tracing.cpu import rewrite as cpu


def conv(shape, kernel, outputs, stride=1, groups=1, dilation=1, spread=1, margin=None):
    rank, space = len(kernel), "XYZ"[: len(kernel)]
    padding = [(size // 2 if margin is None else margin,) * 2 for size in kernel]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")

    def function(x, w):
        return lax.conv_general_dilated(
            x, w, [stride] * rank, padding, [spread] * rank, [dilation] * rank, layouts, groups
        )

    return function, shape, (*kernel, shape[-1] // groups, outputs)


def pool(shape, window, stride):
    return lambda x: nnx.max_pool(x, window, (stride,) * len(window), "SAME"), shape


def in_a_scan(function, *shapes):
    return lambda x, w: lax.scan(lambda x, _: (function(x, w), None), x, length=2)[0], *shapes


IMAGES = (32, 28, 28, 32)
CASES = {
    "1-D, 5 wide": conv((64, 128, 64), (5,), 64),
    "3x3, 1 channel": conv((128, 28, 28, 1), (3, 3), 32),
    "3x3, 3 channels": conv((32, 32, 32, 3), (3, 3), 32),
    "3x3": conv(IMAGES, (3, 3), 32),
    "3x3 inside a scan": in_a_scan(*conv((8, 14, 14, 32), (3, 3), 32)),
    "4 groups inside a scan": in_a_scan(*conv((8, 14, 14, 32), (3, 3), 32, groups=4)),
    "3x3 on 2 by 2": conv((32, 2, 2, 256), (3, 3), 256),
    "3x3, no padding": conv((128, 13, 13, 32), (3, 3), 64, margin=0),
    "1x1": conv(IMAGES, (1, 1), 64),
    "strided": conv(IMAGES, (3, 3), 64, stride=2),
    "dilated": conv(IMAGES, (3, 3), 32, dilation=2),
    "transposed": conv((32, 14, 14, 32), (3, 3), 32, spread=2),
    "3-D": conv((4, 12, 12, 12, 16), (3, 3, 3), 16),
    "4 groups": conv(IMAGES, (3, 3), 32, groups=4),
    "32 groups": conv((16, 14, 14, 128), (3, 3), 128, groups=32),
    "depthwise 3x3": conv(IMAGES, (3, 3), 32, groups=32),
    "depthwise, strided": conv(IMAGES, (3, 3), 32, groups=32, stride=2),
    "depthwise 7x7": conv((16, 14, 14, 64), (7, 7), 64, groups=64),
    "depthwise 1-D, doubling": conv((32, 256, 32), (9,), 64, groups=32),
    "max pool 2x2": pool(IMAGES, (2, 2), 2),
    "max pool 3x3, stride 2": pool(IMAGES, (3, 3), 2),
    "max pool 5x5, stride 1": pool(IMAGES, (5, 5), 1),
    "max pool 1-D": pool((64, 256, 32), (3,), 1),
    "max pool 3-D": pool((8, 16, 16, 16, 16), (2, 2, 2), 2),
}


def speed_up(function, *shapes):
    def with_gradients(cotangent, *arguments):
        value, pull = jax.vjp(function, *arguments)
        return value, pull(cotangent)

    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(shape, np.float32) for shape in shapes]
    arguments = jax.device_put([np.ones(jax.eval_shape(function, *arguments).shape, np.float32), *arguments])
    rewritten = core.jaxpr_as_fun(cpu.rewriter().rewrite(jax.make_jaxpr(with_gradients)(*arguments)))
    programs = jax.jit(with_gradients), jax.jit(rewritten, compiler_options=cpu.COMPILER_OPTIONS)

    def seconds(program):
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        return time.perf_counter() - start

    return statistics.median([seconds(programs[0]) / seconds(programs[1]) for _ in range(8)][1:])


if __name__ == "__main__":
    print(f"jax {jax.__version__}: times faster than untouched, median of 7")
    for name, case in CASES.items():
        print(f"{name:26}{speed_up(*case):6.1f}", flush=True)
