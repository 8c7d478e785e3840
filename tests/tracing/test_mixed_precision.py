"""Training with 16-bit matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    blobs,
    quiet,
    weights_of,
)

import fitkit as fk
from fitkit.model import parts_of
from fitkit.step.pure_model import StepKeys
from fitkit.tracing.jaxpr import equations

X, Y = blobs(50)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_every_product_is_16_bit_and_the_rest_is_not(precision):
    class Deep(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(3000, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.conv, self.recur = nnx.Conv(4, 4, 3, rngs=rngs), nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs))
            self.bare = nnx.Param(jnp.eye(3))

        def __call__(self, ids):
            return self.recur(self.conv(self.norm(self.embed(ids))))[:, -1] @ self.bare[...]

    ids, net = np.repeat(2049 + Y[:, None], 3, 1), Deep(nnx.Rngs(0))  # 16 bits cannot tell these ids apart.
    model = fk.compile(net, loss="cross_entropy", precision=precision, lr=0.1)
    blueprint, weights = parts_of(model).adapter.split()
    forward = parts_of(model).pure_model(blueprint, train=True)
    traced = jax.make_jaxpr(jax.grad(lambda weights: forward(weights, ids, StepKeys())[0].sum()))(weights)
    products = [e for e in equations(traced.jaxpr) if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert len(products) > 8
    assert {str(var.aval.dtype) for product in products for var in product.invars} == {precision}
    assert quiet(model, (ids, Y), batch_size=50).fit(25).history["accuracy"][-1] == 1
    assert {array.dtype for array in (*weights_of(net), model.predict(ids))} == {np.dtype("float32")}


@pytest.mark.parametrize("gradient", [1e-9, 100.0])
def test_the_loss_scale_saves_small_gradients_and_skips_overflows(gradient):
    net = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model = fk.compile(net, loss=lambda out, _: out * gradient, optimizer="sgd", lr=0.1 / gradient, precision="float16")
    quiet(model, (np.ones((10, 1)), np.ones(10)), batch_size=1).fit(1)
    skipped = 6 if gradient > 1 else 0  # 100 * 2**9 is the first that fits float16.
    assert float(net.kernel[0, 0]) == pytest.approx(-0.1 * (10 - skipped), 0.01)
