"""The primitives that have many settings, each with seeded random ones. A test compiles several at once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from onnx_graphs import assert_same_as_jax

ROWS = 3


def numbers(random, low, high, count):
    return tuple(random.integers(low, high + 1, count).tolist())


def shuffled(random, count):
    return tuple(random.permutation(count).tolist())


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def convolution(random):
    spatial, groups, inputs, outputs = numbers(random, 1, 3, 4)
    axes = lax.ConvDimensionNumbers(*(shuffled(random, spatial + 2) for _ in range(3)))
    kernel = normal(random, groups * outputs, inputs, *numbers(random, 1, 3, spatial))
    convolve = functools.partial(
        lax.conv_general_dilated,
        rhs=kernel.transpose(np.argsort(axes.rhs_spec)),
        window_strides=numbers(random, 1, 2, spatial),
        padding=[numbers(random, -1, 3, 2) for _ in range(spatial)],
        lhs_dilation=numbers(random, 1, random.choice([1, 3]), spatial),
        rhs_dilation=numbers(random, 1, 2, spatial),
        dimension_numbers=axes,
        feature_group_count=groups,
    )
    x = normal(random, ROWS, groups * inputs, *numbers(random, 7, 8, spatial))
    return lambda x: convolve(x.transpose(np.argsort(axes.lhs_spec))).transpose(axes.out_spec), x


def pooling(random):
    rank = random.integers(1, 5)
    initial, combine = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][random.choice([0, 0, 1, 2, 2])]
    window = (1, *numbers(random, 1, 3, rank))
    is_plain = random.random() < 0.7
    padding = [(0, 0), *(numbers(random, *((0, size - 1) if is_plain else (-1, 3)), 2) for size in window[1:])]
    strides, base, dilation = ((1, *numbers(random, 1, most, rank)) for most in (2, 2 - is_plain, 2 - is_plain))
    x = normal(random, ROWS, *numbers(random, 7, 8, rank))
    return lambda x: lax.reduce_window(x, initial, combine, window, strides, padding, base, dilation), x


def product(random):
    counts = numbers(random, 0, 2, 4)
    batch, summed, left, right = (
        letters[:count] for letters, count in zip(("ab", "cd", "ef", "gh"), counts, strict=True)
    )
    sizes = dict(zip("abcdefgh", numbers(random, 1, 4, 8), strict=True))
    first, second = (list(random.permutation(list(batch + summed + free))) for free in (left, right))
    axes = [[[side.index(letter) for letter in letters] for side in (first, second)] for letters in (summed, batch)]
    weights = normal(random, *(sizes[letter] for letter in second))
    x = normal(random, ROWS, *(sizes[letter] for letter in first))
    is_shared = random.random() < 0.5

    def of_row(row):
        return lax.dot_general(row, weights if is_shared else weights * row.sum(), axes)

    return jax.vmap(of_row), x


def windows(random):
    """Return a gather's array, indices, dimension numbers and window sizes, and the mode."""
    rank = random.integers(1, 4)
    shape = numbers(random, 3, 5, rank)
    indexed = shuffled(random, rank)[: random.integers(1, rank + 1)]
    collapsed = tuple(axis for axis in range(rank) if random.random() < 0.5)
    sizes = tuple(1 if axis in collapsed else int(random.integers(1, shape[axis] + 1)) for axis in range(rank))
    batch = numbers(random, 1, 3, random.integers(3))
    offsets = tuple(sorted(shuffled(random, len(batch) + rank - len(collapsed))[len(batch) :]))
    indices = random.integers(-1, 4, (ROWS, *batch, len(indexed))).astype(np.float32)
    return normal(random, *shape), indices, (offsets, collapsed, indexed), sizes, str(random.choice(["clip", "fill"]))


def gather(random):
    table, indices, axes, sizes, mode = windows(random)
    is_shared = random.random() < 0.6

    def of_row(at):
        array = table if is_shared else table + at.sum()
        return lax.gather(array, at.astype(int), lax.GatherDimensionNumbers(*axes), sizes, mode=mode)

    return jax.vmap(of_row), indices


def scatter(random):
    table, indices, axes, sizes, mode = windows(random)
    write = random.choice([lax.scatter_add, lax.scatter_max, lax.scatter_mul])

    def of_row(at):
        updates = jnp.cos(lax.gather(table, at.astype(int), lax.GatherDimensionNumbers(*axes), sizes, mode="clip"))
        return write(table, at.astype(int), updates, lax.ScatterDimensionNumbers(*axes), mode=mode)

    return jax.vmap(of_row), indices


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("make", [convolution, pooling, product, gather, scatter])
def test_any_settings_give_what_jax_gives(make, seed):
    random = np.random.default_rng(seed)
    functions, arrays = zip(*(make(random) for _ in range(12)), strict=True)

    def each(*arrays):
        return [function(x) for function, x in zip(functions, arrays, strict=True)]

    assert_same_as_jax(each, *arrays, rows_are_independent=True)
