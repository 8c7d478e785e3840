"""Training with 16-bit matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import blobs, quiet, weights_of

import fitkit as fk
from fitkit.model import parts_of
from fitkit.step.pure_model import StepKeys
from fitkit.tracing.jaxpr import equations

X, Y = blobs(50)
IDS = np.repeat(2049 + Y[:, None], 3, 1)  # 16 bits cannot tell these ids apart.


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(3000, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.conv = nnx.Conv(4, 4, 3, rngs=rngs)
        self.recur = nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs))
        self.bare = nnx.Param(jnp.eye(3))

    def __call__(self, ids):
        return self.recur(self.conv(self.norm(self.embed(ids))))[:, -1] @ self.bare[...]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_every_product_is_16_bit(precision):
    model = fk.compile(Deep(nnx.Rngs(0)), loss="cross_entropy", precision=precision)
    blueprint, weights = parts_of(model).adapter.split()
    forward = parts_of(model).pure_model(blueprint, train=True)
    traced = jax.make_jaxpr(jax.grad(lambda weights: forward(weights, IDS, StepKeys())[0].sum()))(weights)
    products = [e for e in equations(traced.jaxpr) if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert len(products) > 8
    assert {str(var.aval.dtype) for product in products for var in product.invars} == {precision}


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_everything_but_the_products_stays_32_bit(precision):
    net = Deep(nnx.Rngs(0))
    model = fk.compile(net, loss="cross_entropy", precision=precision, lr=0.1)
    assert quiet(model, (IDS, Y), batch_size=50).fit(25).history["accuracy"][-1] == 1
    assert {array.dtype for array in (*weights_of(net), model.predict(IDS))} == {np.dtype("float32")}


def weight_after_ten_float16_steps(gradient):
    """Each step that is not skipped lowers the weight by 0.1."""
    net = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model = fk.compile(net, loss=lambda out, _: out * gradient, optimizer="sgd", lr=0.1 / gradient, precision="float16")
    quiet(model, (np.ones((10, 1)), np.ones(10)), batch_size=1).fit(1)
    return float(net.kernel[0, 0])


def test_the_loss_scale_saves_small_gradients():
    assert weight_after_ten_float16_steps(gradient=1e-9) == pytest.approx(-0.1 * 10, 0.01)


def test_a_step_that_overflows_is_skipped():
    skipped = 6  # 100 * 2**9 is the first that fits float16.
    assert weight_after_ten_float16_steps(gradient=100.0) == pytest.approx(-0.1 * (10 - skipped), 0.01)
