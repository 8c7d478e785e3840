import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from onnx_graphs import assert_same_as_jax

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 4, 6)).astype(np.float32)
W = RANDOM.normal(size=(6, 6)).astype(np.float32) / 2
# Some are negative, and some are out of range on each side.
INDICES = np.array([[0, -1, 9], [3, 3, 1], [-9, 2, 4], [1, 0, -4], [5, -2, 2]], np.int32)
EDGES = np.array([[np.nan, -np.inf, np.inf, 0, -0.5, 0.5, 1.5, 2.5, -2.5, 0.49999997, 3e9, -3e9, 1, -1]], np.float32)

ACTIVATIONS = "relu relu6 sigmoid softplus soft_sign silu log_sigmoid leaky_relu hard_sigmoid hard_silu hard_tanh elu"
ACTIVATIONS += " celu selu gelu glu mish squareplus sparse_plus softmax log_softmax standardize"
UNARY = "sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh exp exp2 log log2 log10 sqrt cbrt square"


def recur(carry, x):
    carry = jnp.tanh(carry @ W + x)
    return carry, carry * 2


def over_time(x, **options):
    return lax.scan(recur, jnp.zeros((x.shape[0], 6)), x.swapaxes(0, 1), **options)


def halvings(x):
    return lax.while_loop(lambda state: abs(state[0]).max() > 0.3, lambda state: (state[0] / 2, state[1] + 1), (x, 0))


FUNCTIONS = {
    "activations": lambda x, i: [getattr(nn, name)(3 * x) for name in ACTIVATIONS.split()],
    "exact gelu": lambda x, i: nn.gelu(3 * x, approximate=False),
    "unary": lambda x, i: [getattr(jnp, name)(x) for name in UNARY.split()],
    "powers": lambda x, i: [x**0, x**3, x**-2, abs(x) ** 0.3, 2**x, i**5, lax.rsqrt(x), x ** i[:, :1, None]],
    "binary": lambda x, i: [x % 0.7, jnp.fmod(x, -0.7), x // 0.7, jnp.arctan2(x, x[:, :1]), lax.clamp(-0.5, x, 1.0)],
    "booleans": lambda x, i: [jnp.where(x > 0, x > 1, x < -1), (x > 0) ^ (x > 1), (x > 0) < (x > 1), (i > 0).all(1)],
    "select among three": lambda x, i: lax.select_n(i % 3, i, -i, i * i),
    "reshapes": lambda x, i: [
        x.reshape(-1, 3),
        x.ravel(),
        x.T,
        x[:, None],
        lax.reshape(x, (24, x.shape[0]), (2, 1, 0)),
    ],
    "sizes from the rows": lambda x, i: [x[::2], x.mean(0), jnp.arange(3 * x.shape[0]), jnp.eye(x.shape[0]), x[-1]],
    "two axes of rows": lambda x, i: (x.reshape(-1, 6) @ x.reshape(-1, 6).T).reshape(x.shape[0], -1, 2),
    "joins": lambda x, i: [jnp.concatenate([x, x]), jnp.stack([x, -x], 2), jnp.tile(x, (2, 1, 2)), x.repeat(2, 1)],
    "splits": lambda x, i: [jnp.split(x, [1, 3], 2), jnp.unstack(x, axis=1), x[:, 1:, ::-2], jnp.roll(x, 2, 2)],
    "pads": lambda x, i: [lax.pad(x, 7.0, [(1, 0, 1), (-1, 2, 2), (1, -2, 0)]), jnp.pad(i > 0, 1)],
    "pads from the edge": lambda x, i: [
        jnp.pad(x, [(0, 0), (2, 1), (1, 3)], way) for way in ("reflect", "edge", "wrap")
    ],
    "constants and inputs as outputs": lambda x, i: [x, x, jnp.ones_like(x), W, jnp.tril(jnp.ones((70, 70)))],
    "reductions": lambda x, i: [
        x.sum(),
        x.prod(1),
        x.max((0, 2)),
        x.min(1),
        x.std(2),
        i.sum(1),
        i.max(0),
        (i > 4).any(),
    ],
    "running": lambda x, i: [x.cumsum(0), i.cumsum(1), x.cumprod(2), lax.cummax(x, 1, True), lax.cumlogsumexp(x, 2)],
    "sorting": lambda x, i: [jnp.sort(x, 0), jnp.argsort(x.round()), jnp.lexsort((i, i > 0)), jnp.median(x, 2)],
    "greatest": lambda x, i: [lax.top_k(x.round(), 3), x.argmax(1), x.round().argmin(2), (i > 0).argmax(1)],
    "searching": lambda x, i: [jnp.digitize(x, np.arange(3.0)), jnp.interp(x, np.arange(6.0), W[0])],
    "embeddings": lambda x, i: [jnp.asarray(W)[i], jnp.take(W, i, 0), jnp.take(W, i, 1, mode="wrap"), nn.one_hot(i, 4)],
    "indexing": lambda x, i: [x[i[:, 0]], x[:, i[0], i[0]], x[:, -1], jnp.take_along_axis(x, i[:, :, None], 1)],
    "dynamic slices": lambda x, i: [
        lax.dynamic_slice_in_dim(x, i[0, 2], 2, 1),
        lax.dynamic_update_slice(x, x[:, :2, :3] * 2, (0, i[0, 1], i[0, 2])),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, at[:2], (2, 3)))(x, i),
        jax.vmap(lambda row, at: lax.dynamic_update_slice(row, W[:2, :3], at[:2]))(x, i),
    ],
    "updates": lambda x, i: [
        x.at[:, 1].set(0),
        x.at[:, 1:3, ::2].multiply(3),
        x.at[:, i.ravel()].add(1),
        x.at[i[:, 0]].max(x, mode="clip"),
        x.at[:, i[0]].subtract(2),
        (x > 0).at[:, 0].set(True),
        jax.vmap(lambda at: jnp.bincount(at, length=4))(i),
    ],
    "resizing": lambda x, i: [jax.image.resize(x, (x.shape[0], 7, 3), way) for way in ("nearest", "linear", "cubic")],
    "attention": lambda x, i: nn.dot_product_attention(
        *(x.reshape(-1, 4, 2, 3), x[:, :, None, :3], x[:, :, None, 3:]),
        is_causal=True,
        key_value_seq_lengths=i[:, 0] % 4 + 1,
    ),
    "max pooling after zeros": lambda x, i: lax.reduce_window(
        jnp.pad(-abs(x[:, None]), [(0, 0), (0, 0), (1, 1), (1, 1)]), -np.inf, lax.max, (1, 1, 2, 2), (1,) * 4, "VALID"
    ),
    "average pooling after zeros": lambda x, i: lax.reduce_window(
        jnp.pad(x, [(0, 0), (0, 0), (3, 3)]), 0.0, lax.add, (1, 1, 2), (1, 1, 1), "VALID"
    ),
    "pooling with a function": lambda x, i: lax.reduce_window(x, 1.0, lax.mul, (1, 2, 2), (1, 1, 2), "SAME"),
    "scans": lambda x, i: [over_time(x), over_time(x, reverse=True), over_time(x[:, :0]), lax.map(jnp.sum, x)],
    "nested scans": lambda x, i: lax.scan(
        lambda x, w: (over_time(x @ w)[1].swapaxes(0, 1), None), x, np.stack([W, -W])
    ),
    "loops": lambda x, i: [halvings(x), halvings(x / 99), jax.vmap(halvings)(x), lax.fori_loop(0, i.max(), jnp.add, x)],
    "branches": lambda x, i: [
        lax.cond(i.sum() > 10, jnp.sin, lambda x: x, x),
        lax.switch(i[-1, 2] - 1, [jnp.sin, jnp.zeros_like, lambda x: x @ W], x),
        jnp.diagonal(x, axis1=1, axis2=2),
    ],
    "gradients": lambda x, i: jax.grad(lambda x: jax.checkpoint(over_time)(nn.relu(x))[0].sum())(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_what_jax_gives(name):
    assert_same_as_jax(FUNCTIONS[name], X, INDICES)


def test_nan_infinities_and_halves_give_what_jax_gives():
    def function(x):
        rounded = [jnp.round(x), lax.round(x), jnp.floor(x), x.astype(np.int32), x.astype(np.uint8), x.astype(bool)]
        extremes = [nn.relu(x), jnp.maximum(x, 1), jnp.minimum(1, x), x.max(1), x[:, ::-1].min(1), x[:, 1:].max(1)]
        orders = [jnp.argsort(x), x[:, ::-1].argmax(1), x[:, ::-1].argmin(1), lax.top_k(x, 3)]
        others = [
            jnp.isfinite(x),
            jnp.sign(x),
            jnp.log1p(x),
            jnp.expm1(x),
            jnp.arctan2(x[:, None], x[:, :, None]),
            nn.sigmoid(x),
        ]
        pooled = lax.reduce_window(jnp.roll(x, 4, 1), -np.inf, lax.max, (1, 2), (1, 1), "VALID")
        return rounded, extremes, orders, others, pooled, jnp.searchsorted(np.arange(3.0), x)

    assert_same_as_jax(function, EDGES, rows_are_independent=True)


def test_small_results_keep_their_digits():
    def function(x):
        return jnp.expm1(x), jnp.log1p(x), lax.erfc(x), nn.sigmoid(4 * x), nn.softplus(4 * x)

    sizes = np.geomspace(1e-12, 8, 400, dtype=np.float32)
    assert_same_as_jax(function, np.stack([sizes, -sizes]), atol=0, rows_are_independent=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_integers_divide_shift_and_overflow_as_in_jax(dtype):
    def function(x):
        x, y = x[:, :, None], x[:, None, :]
        quotients = [x // y, x % y, lax.div(x, y), lax.rem(x, y), x // 3]
        bits = [~x, x ^ y, x << y, x >> y, lax.shift_right_logical(x, y), x.astype(np.int16), x.astype(np.float32)]
        return quotients, bits, x * y, x - y, -x, jnp.maximum(x, y), jnp.where(x < y, x, y), x @ y

    limits = np.iinfo(dtype)
    numbers = np.array([[0, 1, -1, 2, 7, -7, 40, limits.min, limits.max]]).astype(dtype)
    assert_same_as_jax(function, numbers, rows_are_independent=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_differs_only_by_its_rounding(dtype):
    weights = jnp.asarray(RANDOM.normal(size=(6, 800)) / 3, dtype)
    assert_same_as_jax(lambda x: nn.gelu(x.astype(dtype) @ weights - 1), X, atol=0.04, rows_are_independent=True)


def test_64_bit_numbers_keep_their_digits():
    with jax.enable_x64():
        arrays = X.astype(np.float64), INDICES.astype(np.int64)
        assert_same_as_jax(
            lambda x, i: [nn.softmax(x @ W)[:, i[0]], jnp.maximum(i * 2**40, 3) // 7], *arrays, atol=0, rtol=1e-12
        )
