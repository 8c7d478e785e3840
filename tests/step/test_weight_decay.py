"""Which parameters a named optimizer's weight decay shrinks."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import quiet, zeros

import fitkit as fk
from fitkit.step.optimizers.weight_decay import is_decayed


class Stack(nnx.Module):
    def __init__(self):
        self.norms = nnx.LayerNorm(2, rngs=nnx.Rngs(0))
        self.norms.scale = nnx.Param(jnp.ones((3, 2)))  # As nnx.scan stacks three layers.
        self.attention = nnx.MultiHeadAttention(1, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        nnx.update(self, jax.tree.map(jnp.ones_like, nnx.state(self, nnx.Param)))

    def __call__(self, x):
        return x


def test_stacked_scales_and_attentions_biases_are_spared():
    net = Stack()
    quiet(fk.compile(net, loss="mse", lr=0.1, weight_decay=1, allow="untrained_weights"), zeros(2)).fit(1)
    query = net.attention.query
    assert (net.norms.scale[0, 0], query.bias[0, 0], query.kernel[0, 0, 0]) == pytest.approx((1, 1, 0.9))


@pytest.mark.parametrize(
    ("path", "layer_type", "expected"),
    [
        ("params.ScanBlock_0.Dense_0.bias", "", False),
        ("params.WeightNorm_0.layer_instance/kernel/scale", "", False),
        ("params.blocks.input_layernorm.weight", "", False),
        ("blocks.ln.gamma", "MyRMSNorm", False),
        ("blocks.query_bias", "Attention", False),
        ("embed.embedding", "Embed", True),
        ("positions", "Transformer", True),
        ("adapter.lora_b", "LoRA", True),
        ("regression.beta", "Regression", True),
        ("norm.projection.kernel", "Linear", True),
        ("first.weight", "SpectralNorm", True),
        ("upscale", "Decoder", True),
    ],
)
def test_a_parameter_with_two_axes_goes_by_what_it_is(path, layer_type, expected):
    keys = tuple(path.split("."))
    assert is_decayed(keys, (3, 2), {keys[:-1]: layer_type}) is expected
