"""The rules for programs with attention, against NumPy and against the untouched program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import quiet, weights_of
from jax import lax
from jax.extend import core

import fitkit as fk
from fitkit.tracing.cpu import attention
from fitkit.tracing.cpu import rewrite as cpu
from fitkit.tracing.jaxpr import equations


def rewritten(function, *arguments):
    """Return the function's results under the rules, and the names of the operations that computed them."""
    traced = cpu.with_attention(cpu.rewriter()).rewrite(jax.make_jaxpr(function)(*arguments))
    results = jax.jit(core.jaxpr_as_fun(traced), compiler_options=cpu.COMPILER_OPTIONS)(*arguments)
    return results, [equation.primitive.name for equation in equations(traced.jaxpr)]


def whole_numbers(generator, shape):
    """Return small whole numbers, which add up exactly in any order."""
    return generator.integers(-3, 4, shape).astype(np.float32)


def large_shape(generator):
    shape = generator.integers(14, 20, 4).tolist()
    for _ in range(generator.integers(3)):
        shape.insert(generator.integers(len(shape) + 1), 1)
    return shape


@pytest.mark.parametrize("seed", range(6))
def test_sums_and_maxima_are_those_of_numpy(seed):
    generator = np.random.default_rng(seed)
    x = whole_numbers(generator, large_shape(generator))
    x.flat[generator.integers(0, x.size, 2)] = np.inf, -np.inf  # No NaN, which XLA's own maxima may pass over.
    split = int(generator.integers(1, x.ndim))
    scattered = tuple(np.flatnonzero(generator.integers(0, 2, x.ndim)).tolist())
    choices = [(x.ndim - 1,), tuple(range(split, x.ndim)), tuple(range(split)), scattered]

    def reductions(x):
        return [reduce(axes) for axes in choices for reduce in (x.sum, x.max)]

    with np.errstate(invalid="ignore"):
        expected = reductions(x)
    for ours, theirs in zip(rewritten(reductions, x)[0], expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_products_over_several_axes_are_those_of_numpy(seed):
    generator = np.random.default_rng(seed)
    left = whole_numbers(generator, large_shape(generator))
    left_axes, right_axes = [((0, 1), (0, 1)), ((0, 1, 2), (0, 1, 2)), ((0, 1), (1, 0))][seed % 3]
    free_sizes = generator.integers(1, 5, generator.integers(3)).tolist()
    right = whole_numbers(generator, [left.shape[axis] for axis in right_axes] + free_sizes)
    (found,), _ = rewritten(lambda a, b: lax.dot_general(a, b, ((left_axes, right_axes), ((), ()))), left, right)
    np.testing.assert_array_equal(found, np.tensordot(left, right, (left_axes, right_axes)), strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "operation"),
    [
        ((1024, 64), np.float32, "dot_general"),
        ((1024, 64), np.int32, "reduce_sum"),
        ((8, 8), np.float32, "reduce_sum"),
        ((8, 8192), np.float32, "reduce_sum"),
    ],
)
def test_only_many_short_rows_of_float32_are_summed_by_a_product(shape, dtype, operation):
    _, names = rewritten(lambda x: x.sum(1), np.ones(shape, dtype))
    assert {"dot_general", "reduce_sum"} & set(names) == {operation}


def test_only_a_large_softmax_of_a_batched_product_counts_as_attention():
    def found_in(function, *shape):
        return attention.has_attention(jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32)).jaxpr)

    assert found_in(lambda x: jax.nn.dot_product_attention(x, x, x), 32, 48, 4, 16)
    assert not found_in(lambda x: jax.nn.dot_product_attention(x, x, x), 2, 8, 4, 16)
    assert not found_in(lambda x: jax.nn.softmax(x @ x), 1024, 1024)
    assert not found_in(lambda x: jnp.tanh(x @ x), 16, 128, 128)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)

    def __call__(self, x):
        mask = nnx.make_causal_mask(x[..., 0])
        return (x + nnx.remat(lambda block, x: block.attention(block.norm(x), mask=mask))(self, x)).mean(1)


@pytest.mark.slow
def test_the_rules_do_not_change_a_trained_transformer(monkeypatch):
    x = np.random.default_rng(0).standard_normal((16, 64, 32), np.float32)
    applied = []
    apply_rule = attention.apply_rule
    monkeypatch.setattr(attention, "apply_rule", lambda *arguments: applied.append(1) or apply_rule(*arguments))

    def trained(rewrite_ops):
        net = Block(nnx.Rngs(0))
        model = fk.compile(net, loss="mse", optimizer="sgd", lr=0.5, rewrite_ops=rewrite_ops)
        quiet(model, (np.tile(x, (4, 1, 1)), np.tile(x[:, 0], (4, 1))), batch_size=16).fit(2)
        return np.concatenate([array.ravel() for array in weights_of(net)])

    untouched = trained(rewrite_ops=False)
    assert not applied
    np.testing.assert_allclose(trained(rewrite_ops=True), untouched, atol=1e-5)
    assert applied
