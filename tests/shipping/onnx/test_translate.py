import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from onnx_graphs import assert_same_as_jax, model_of

from fitkit.shipping.onnx.refusal import NotCovered
from fitkit.tracing.precision import with_products_in

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def operators(model):
    return [node.op_type for node in model.graph.node]


def test_a_dense_layer_takes_no_more_nodes_than_by_hand():
    layer = nnx.Linear(4, 8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert operators(model_of(lambda x: nnx.relu(layer(x)), X)) == ["MatMul", "Add", "Relu", "Identity"]


def test_what_does_not_depend_on_the_input_is_computed_beforehand_even_without_a_rule():
    def function(x):
        return x * jnp.fft.fft(jnp.arange(4.0)).real

    assert operators(model_of(function, X)) == ["Mul", "Identity"]
    assert_same_as_jax(function, X)


def test_a_weight_that_is_used_in_several_ways_is_stored_once():
    table = jnp.asarray(np.random.default_rng(0).normal(size=(5000, 4)), np.float32)

    def function(x):
        x = lax.scan(lambda x, _: (x @ table.T @ table, None), x, length=2)[0]
        return table[x.argmax(1)] @ (2 * table).T

    assert table.nbytes < model_of(function, X).ByteSize() < 1.1 * table.nbytes


def test_16_bit_weights_stay_small():
    weights = jnp.ones((4, 5000), jnp.bfloat16)
    assert model_of(lambda x: x @ weights, X).ByteSize() < 1.1 * weights.nbytes


def test_keys_and_prints_that_no_output_needs_are_left_out_of_loops_and_calls():
    @jax.jit
    def step(carry, _):
        x, key = carry
        jax.debug.callback(lambda x: None, x)
        key, other = jax.random.split(key)
        return (jnp.sin(x), key), jax.random.normal(other, x.shape)

    assert_same_as_jax(lambda x: lax.scan(step, (x, jax.random.key(0)), length=3)[0][0], X)


def test_a_function_is_translated_with_the_weights_that_it_has_now():
    weights = {"scale": np.float32(2)}

    def function(x):
        return x * weights["scale"]

    before = model_of(function, X)
    weights["scale"] = np.float32(3)
    assert model_of(function, X) != before


def spectrum(x):
    return abs(jnp.fft.fft(x))


def other_spectrum(x):
    return abs(jnp.fft.fft(x)) + 1


def noisy(x):
    keys = jax.random.split(jax.random.key(0))
    return x + jax.random.normal(keys[1], (4,))


def in_numpy(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((4,), x.dtype), x[0])


def gamma(x):
    return lax.lgamma(x)


def running_maximum(x):
    return lax.cummax(x, 0)


@pytest.mark.parametrize(
    ("function", "problem", "code"),
    [
        (spectrum, "complex numbers for fft", "return abs(jnp.fft.fft(x))"),
        (other_spectrum, "complex numbers for fft", "return abs(jnp.fft.fft(x)) + 1"),
        (noisy, "draws random numbers", "return x + jax.random.normal(keys[1], (4,))"),
        (in_numpy, "pure_callback", "return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((4,), x.dtype), x[0])"),
        (lambda x: lax.map(jax.jit(gamma), x), "uses lgamma,", "return lax.lgamma(x)"),
        (lambda x: with_products_in("bfloat16", lambda: gamma(x @ X.T)), "uses lgamma,", "return lax.lgamma(x)"),
        (running_maximum, "cummax along an axis whose length depends on the number of rows", "return lax.cummax(x, 0)"),
    ],
)
def test_what_is_not_covered_is_refused_by_name_and_line(function, problem, code):
    with pytest.raises(NotCovered) as caught:
        model_of(function, X)
    first, place, line, _ = str(caught.value).splitlines()
    assert problem in first
    assert __file__ in place
    assert line.strip() == code
