"""Each rule against the untouched operation, in value and gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import quiet, weights_of
from jax import lax
from jax.extend import core

import fitkit as fk
from fitkit.runtime import programs
from fitkit.tracing.cpu import rewrite as cpu
from fitkit.tracing.jaxpr import equations
from fitkit.tracing.precision import with_products_in


def operations(traced):
    return [equation for equation in equations(traced.jaxpr) if equation.primitive.name in cpu._RULES]


def comparer(function, *examples, reference=None):
    """Return a check of `function` and its gradients, and the rewritten trace."""

    def with_gradients(cotangent, *arguments, of=function):
        value, pull = jax.vjp(of, *arguments)
        return value, *pull(cotangent)

    result = jax.eval_shape(function, *examples)
    cotangent = np.random.default_rng(0).integers(1, 4, result.shape).astype(result.dtype)
    traced = jax.make_jaxpr(with_gradients)(cotangent, *examples)
    rewritten = cpu.rewriter().rewrite(traced)
    ours = jax.jit(core.jaxpr_as_fun(rewritten), compiler_options=cpu.COMPILER_OPTIONS)
    theirs = jax.jit(functools.partial(with_gradients, of=reference or function))

    def check(*arguments):
        # Small whole numbers add up exactly in any order, so the results must be equal.
        for found, expected in zip(ours(cotangent, *arguments), theirs(cotangent, *arguments), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_array_equal(np.asarray(found, float), np.asarray(expected, float))

    return check, rewritten


def whole_numbers(generator, shape, dtype=np.float32, special=()):
    values = generator.integers(-2, 3, shape).astype(dtype)
    for value in special:
        values.flat[generator.integers(0, values.size, 1 + values.size // 40)] = value
    return values


SEEDS = [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 120))]


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions_are_exact(seed):
    generator = np.random.default_rng(seed)
    rank = 1 + seed % 3
    pick = generator.choice
    groups, inputs, outputs = [(1, 1, 3), (1, 9, 5), (4, 1, 1), (3, 1, 2), (2, 3, 2)][seed % 5]
    strides = pick([1, 1, 2, 3], rank).tolist()
    kernel = pick([1, 2, 3], rank).tolist()
    dilation = pick([1, 1, 2], rank).tolist()
    spread = pick([1, 1, 1, 2], rank).tolist()
    padding = [(int(pick([0, 1, 2])), int(pick([-1, 0, 1]))) for _ in range(rank)]
    dtype = pick([np.float32, np.float32, jnp.bfloat16, np.float16])
    space = "XYZ"[:rank]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C") if pick(3) else (f"NC{space}", f"OI{space}", f"NC{space}")
    sizes = {"N": 2, "C": inputs * groups, "I": inputs, "O": outputs * groups}
    x_shape = [sizes.get(axis, 6 + ord(axis) % 3) for axis in layouts[0]]
    w_shape = [sizes.get(axis) or kernel[space.index(axis)] for axis in layouts[1]]

    def function(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, spread, dilation, layouts, groups)

    def padded_first(x, w):  # XLA in jax 0.10 can give wrong values where one end is cropped and the other padded.
        margins = [(*padding[i], spread[i] - 1) if (i := space.find(axis)) >= 0 else (0, 0, 0) for axis in layouts[0]]
        x = lax.pad(x, np.zeros((), dtype), margins)
        return lax.conv_general_dilated(x, w, strides, "VALID", None, dilation, layouts, groups)

    x = whole_numbers(generator, x_shape, dtype)
    w = whole_numbers(generator, w_shape, dtype)
    check, _ = comparer(function, x, w, reference=padded_first)
    check(x, w)
    check(whole_numbers(generator, x_shape, dtype, [np.nan, np.inf]), w)


@pytest.mark.parametrize(("size", "stride"), [((2, 2), 1), ((1, 3), 2)])
def test_an_image_smaller_than_the_kernel_is_convolved_by_a_matrix_product(size, stride):
    def function(x, w):
        return lax.conv_general_dilated(x, w, (stride, stride), [(1, 1)] * 2, None, None, ("NXYC", "XYIO", "NXYC"))

    generator = np.random.default_rng(0)
    x, w = whole_numbers(generator, (2, *size, 9)), whole_numbers(generator, (3, 3, 9, 5))
    check, rewritten = comparer(function, x, w)
    check(x, w)
    assert len(operations(rewritten)) == 1  # The kernel's gradient.


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding", "mark_of_form"),
    [
        pytest.param((2, 6, 5, 1), (3, 2, 1, 8), [(1, 1), (0, 1)], "split", id="one input channel"),
        pytest.param((2, 6, 7, 9), (3, 2, 9, 11), [(0, 0), (0, 0)], "split", id="no padding"),
        pytest.param((2, 4, 9, 9), (2, 3, 9, 5), [(3, 2), (1, 3)], "split", id="more padding than the kernel reaches"),
        pytest.param((2, 14, 3, 4), (3, 3, 1, 4), [(1, 1), (1, 1)], "reduce", id="depthwise, in runs of rows"),
        pytest.param((2, 3, 16, 2), (3, 3, 1, 6), [(1, 1), (1, 1)], "reduce", id="depthwise, in runs of columns"),
        pytest.param((8, 4, 4, 4), (2, 2, 1, 4), [(0, 0), (0, 0)], "reduce", id="depthwise, in runs of images"),
        pytest.param((1, 11, 11, 2), (3, 5, 1, 2), [(1, 1), (2, 2)], "reduce", id="depthwise, many taps and no runs"),
    ],
)
def test_each_special_form_of_convolution_is_exact(x_shape, w_shape, padding, mark_of_form):
    def function(x, w):
        groups = x_shape[-1] // w_shape[-2]
        return lax.conv_general_dilated(x, w, (1, 1), padding, None, None, ("NXYC", "XYIO", "NXYC"), groups)

    generator = np.random.default_rng(0)
    x, w = whole_numbers(generator, x_shape), whole_numbers(generator, w_shape)
    check, rewritten = comparer(function, x, w)
    assert mark_of_form in {equation.primitive.name for equation in equations(rewritten.jaxpr)}
    check(x, w)
    check(whole_numbers(generator, x_shape, special=[np.nan, np.inf]), w)


@pytest.mark.parametrize("seed", SEEDS[:9] + SEEDS[15:60])
def test_max_pooling_is_exact_even_for_ties_or_non_finite_values(seed):
    generator = np.random.default_rng(seed)
    rank = 1 + seed % 3
    window = (1, *generator.integers(2, 4, rank).tolist(), 1)
    strides = (1, *generator.integers(1, 4, rank).tolist(), 1)
    padding = ["VALID", "SAME", [(0, 0), *[(1, 1)] * rank, (0, 0)]][generator.integers(3)]
    shape = (2, *generator.integers(4, 9, rank), 3)
    dtype = generator.choice([np.float32, np.float32, jnp.bfloat16])
    check, rewritten = comparer(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, padding), np.zeros(shape, dtype)
    )
    assert not operations(rewritten)
    for special in ([], [np.inf, -np.inf], [np.nan], [-np.inf] * 100):
        check(whole_numbers(generator, shape, dtype, special))


def block(x, w):
    x = lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NXC", "XIO", "NXC"), feature_group_count=4)
    return nnx.max_pool(x, (3,), (1,), "SAME")


def with_custom_vjp(x, w):
    function = jax.custom_vjp(block)
    function.defvjp(lambda x, w: (block(x, w), (x, w)), lambda saved, g: jax.vjp(block, *saved)[1](2 * g))
    return function(x, w)


def with_custom_jvp(x, w):
    function = jax.custom_jvp(block)
    function.defjvp(lambda primals, tangents: (function(*primals), 3 * tangents[0]))
    return function(x, w)


@pytest.mark.parametrize(
    "nested",
    [
        jax.jit(block),
        jax.checkpoint(block),
        lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
        lambda x, w: lax.cond(x.sum() < 1e9, block, lambda x, w: x, x, w),
        lambda x, w: (
            x
            + lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, block(*c[1:]), c[2]), (0, *lax.stop_gradient((x, w)))
            )[1]
        ),
        lambda x, w: jax.vmap(block, (0, None))(x[None], w)[0],
        with_custom_vjp,
        with_custom_jvp,
    ],
)
def test_rules_reach_into_nested_programs(nested):
    generator = np.random.default_rng(0)
    x = whole_numbers(generator, (2, 6, 4))
    w = whole_numbers(generator, (3, 1, 4))
    check, rewritten = comparer(nested, x, w)
    assert not operations(rewritten)
    check(x, w)


def test_a_barrier_in_a_tiny_loop_compiles_with_the_options():
    def function(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.optimization_barrier(2 * x) + 1, x)

    assert jax.jit(function, compiler_options=cpu.COMPILER_OPTIONS)(np.ones(2, np.float32)).tolist() == [15, 15]


def rewritten_result(function, *arguments):
    rewritten = cpu.rewriter().rewrite(jax.make_jaxpr(function)(*arguments))
    return jax.jit(core.jaxpr_as_fun(rewritten), compiler_options=cpu.COMPILER_OPTIONS)(*arguments)


def test_a_convolution_in_mixed_precision_is_not_rounded_to_bfloat16_on_the_way():
    def function(x, w):
        return with_products_in("bfloat16", lambda: lax.conv(x, w, (1,), "VALID"))

    x = np.full((1, 2, 3), 257, np.float32)  # This is 256 in bfloat16.
    with jax.checking_leaks():
        (found,) = rewritten_result(function, x, np.ones((1, 2, 3), np.float32))
    assert found.item() == 6 * 257


def test_rounding_to_bfloat16_on_purpose_is_kept():
    def function(x, w):
        return lax.conv(x.astype(jnp.bfloat16).astype(np.float32), w, (1,), "VALID")

    (found,) = rewritten_result(function, np.full((1, 2, 3), 257, np.float32), np.ones((1, 2, 3), np.float32))
    assert found.item() == 6 * 256


def test_what_no_rule_covers_is_left_alone():
    def function(x):
        wide_window = nnx.max_pool(x, (7, 7))
        of_integers = lax.reduce_window(x.astype(int), -(2**31), lax.max, (1, 2, 2, 1), (1,) * 4, "VALID")
        return wide_window, of_integers

    traced = jax.make_jaxpr(function)(np.zeros((1, 8, 8, 2), np.float32))
    assert len(operations(cpu.rewriter().rewrite(traced))) == 2


def trained(width=12, **options):
    rngs = nnx.Rngs(0)
    generator = np.random.default_rng(0)
    net = nnx.Sequential(
        nnx.Conv(1, width, (3, 3), rngs=rngs),
        lambda h: nnx.max_pool(nnx.relu(h), (3, 3), (2, 2), "SAME"),
        nnx.Conv(width, width, (3, 3), feature_group_count=width, rngs=rngs),
        nnx.ConvTranspose(width, 4, (2, 2), (2, 2), rngs=rngs),
        lambda h: h.mean((1, 2)),
    )
    model = fk.compile(net, loss="cross_entropy", optimizer="sgd", lr=0.1, **options)
    data = generator.normal(size=(8, 8, 8, 1)), np.arange(8) % 4
    history = quiet(model, data, data, batch_size=4).fit(2).history
    return np.concatenate(
        [array.ravel() for array in (*weights_of(net), model.predict(data[0]))] + [history["val_loss"]]
    )


def test_rewrites_do_not_change_the_trained_model(monkeypatch):
    rewritten = trained()
    monkeypatch.setattr(type(cpu.rewriter()), "evaluate", pytest.fail)
    np.testing.assert_allclose(rewritten, trained(rewrite_ops=False), atol=1e-5)


@pytest.mark.parametrize(
    ("table", "key", "width"), [(cpu._RULES, "reduce_window_max", 5), (cpu.COMPILER_OPTIONS, "xla_cpu_gone", 6)]
)
@pytest.mark.slow
def test_a_broken_rewrite_falls_back_with_one_warning(monkeypatch, table, key, width):
    monkeypatch.setitem(table, key, "broken")
    programs._warned_of_fallback.clear()
    with pytest.warns(fk.FitWarning, match="rewrite_ops=False") as caught:
        results = trained(width)
    assert len(caught) == 1
    np.testing.assert_allclose(results, trained(width, rewrite_ops=False), atol=1e-5)


def test_a_sum_for_each_channel_beside_a_convolution_keeps_its_value():
    def channel_means(x):
        return jax.lax.conv(x, np.ones((4, 2, 1, 1), np.float32).cumsum(0), (1, 1), "VALID").sum((0, 2, 3)) / 8192

    x = np.random.default_rng(0).random((8, 2, 32, 32), np.float32)
    rewritten = cpu.rewriter().rewrite(jax.make_jaxpr(channel_means)(x))
    assert "optimization_barrier" in str(rewritten)
    (found,) = jax.jit(jax.extend.core.jaxpr_as_fun(rewritten))(x)
    np.testing.assert_allclose(found, 2 * x.mean() * np.arange(1, 5), rtol=1e-4)
