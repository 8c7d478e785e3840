"""Whole models of each family, in each library, through `model.export`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnxruntime
import pytest
from flax import linen, nnx
from keras import layers

import fitkit as fk

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((5, 8, 8, 3), np.float32)
SERIES = RANDOM.normal(size=(5, 12, 2)).astype(np.float32)
# Each row has from 2 to 6 tokens, and then zeros.
TOKENS = RANDOM.integers(1, 20, (5, 6), np.int64) * (np.arange(6) < np.arange(2, 7)[:, None])

pytestmark = pytest.mark.slow


class NnxImages(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Conv(3, 6, (3, 3), feature_group_count=3, padding="CIRCULAR", rngs=rngs),
            nnx.GroupNorm(6, 2, rngs=rngs),
            nnx.PReLU(),
            nnx.ConvTranspose(6, 4, (3, 3), 2, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.InstanceNorm(4, rngs=rngs),
        )

    def __call__(self, x):
        return nnx.avg_pool(self.layers(x), (3, 3), (2, 2), "SAME", count_include_pad=False)


class NnxTokens(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)
        self.norm = nnx.RMSNorm(8, rngs=rngs)
        cells = nnx.GRUCell(8, 4, rngs=rngs), nnx.OptimizedLSTMCell(8, 4, rngs=rngs)
        self.recurrent = nnx.Bidirectional(*map(nnx.RNN, cells))
        self.stack = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(rngs.params(), 3))

    def __call__(self, tokens):
        x = self.embed(tokens)
        mask = nnx.combine_masks(nnx.make_causal_mask(tokens), nnx.make_attention_mask(tokens > 0, tokens > 0))
        x = self.recurrent(self.norm(x + self.attention(x, mask=mask)), seq_lengths=(tokens > 0).sum(1))
        x = nnx.scan(lambda x, layer: nnx.gelu(layer(x)), out_axes=nnx.Carry)(x, self.stack)
        return self.embed.attend(x)


class LinenImages(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.WeightNorm(linen.Conv(4, (3, 3), kernel_dilation=2))(x)
        x = linen.max_pool(linen.GroupNorm(2)(x), (3, 3), (2, 2), "SAME")
        x = linen.ConvTranspose(2, (4, 4), (2, 2), transpose_kernel=True)(linen.silu(x))
        return linen.ConvLocal(2, (2, 2))(x)


class LinenTokens(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(20, 8)(tokens)
        x = linen.LayerNorm()(x + linen.MultiHeadAttention(2)(x, mask=linen.make_causal_mask(tokens)))
        recurrent = linen.Bidirectional(linen.RNN(linen.LSTMCell(4)), linen.RNN(linen.GRUCell(4)))
        (forward, backward), x = recurrent(x, seq_lengths=(tokens > 0).sum(1), return_carry=True)
        return x.mean(1) + jnp.concatenate([forward[1], backward], -1)


def equinox_images():
    keys = jax.random.split(jax.random.key(0), 2)
    return eqx.nn.Sequential(
        [
            eqx.nn.Lambda(lambda image: image.transpose(2, 0, 1)),
            eqx.nn.Conv2d(3, 6, 3, padding=1, groups=3, padding_mode="REFLECT", key=keys[0]),
            eqx.nn.GroupNorm(2, 6),
            eqx.nn.MaxPool2d(3, 2, padding=1, use_ceil=True),
            eqx.nn.ConvTranspose2d(6, 4, 3, 2, output_padding=1, groups=2, key=keys[1]),
            eqx.nn.AvgPool2d(2),
            eqx.nn.AdaptiveAvgPool2d(3),
            eqx.nn.AdaptiveMaxPool2d(2),
        ]
    )


class EquinoxTokens(eqx.Module):
    layers: tuple

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 4)
        self.layers = (
            eqx.nn.Embedding(20, 8, key=keys[0]),
            eqx.nn.RotaryPositionalEmbedding(8),
            eqx.nn.MultiheadAttention(2, 8, dropout_p=0.1, key=keys[1]),
            eqx.nn.LayerNorm(8),
            eqx.nn.GRUCell(8, 4, key=keys[2]),
        )

    def __call__(self, tokens, key=None):
        embed, rotate, attend, norm, cell = self.layers
        x = rotate(jax.vmap(embed)(tokens))
        x = jax.vmap(norm)(attend(x, x, x, mask=jnp.broadcast_to(tokens > 0, (6, 6)), key=key))
        return jax.lax.scan(lambda state, item: (cell(item, state), None), jnp.zeros(4), x)[0]


def keras_images():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.RandomFlip(),
            layers.Resizing(10, 9),
            layers.SeparableConv2D(4, 3, padding="same", activation="hard_silu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(padding="same"),
            layers.Conv2DTranspose(4, 3, 2, activation="gelu"),
            layers.GroupNormalization(2),
            layers.UpSampling2D(),
            layers.AveragePooling2D(3, padding="same"),
            layers.Reshape((8, 2, 4, 4)),
            layers.Conv3D(4, 2, groups=2),
            layers.GlobalMaxPooling3D(),
        ]
    )


def keras_tokens():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.1))(x)
    return keras.Model(tokens, layers.GRU(3)(x))


def functional():
    def apply(params, x):
        x = jax.lax.conv(x.swapaxes(1, 2), params["kernel"], (2,), "SAME")
        return jax.lax.associative_scan(jnp.add, jax.nn.mish(x), axis=2).reshape(len(x), -1)

    return fk.Functional(apply, {"kernel": jnp.asarray(RANDOM.normal(size=(3, 2, 3)), np.float32)})


def trained(net):
    """Move every weight and statistic, since a new net's adapters and last scales are 0."""
    state = nnx.state(net, (nnx.Param, nnx.BatchStat))
    nnx.update(net, jax.tree.map(lambda x: np.asarray(x) + RANDOM.random(x.shape, np.float32) / 10, state))
    return net


MODELS = {
    "nnx images": (lambda: trained(NnxImages(nnx.Rngs(0))), IMAGES),
    "nnx tokens": (lambda: NnxTokens(nnx.Rngs(0)), TOKENS),
    "linen images": (LinenImages, IMAGES),
    "linen tokens": (LinenTokens, TOKENS),
    "equinox images": (equinox_images, IMAGES),
    "equinox tokens": (EquinoxTokens, TOKENS),
    "keras images": (keras_images, IMAGES),
    "keras tokens": (keras_tokens, TOKENS),
    "functional": (functional, SERIES),
    "ResNet": (lambda: trained(fk.nets.ResNet(3, depth=[1, 1], widths=[8, 8])), (IMAGES * 255).astype(np.uint8)),
    "Bert": (lambda: trained(fk.nets.Bert(20, 3, width=8, depth=1, heads=2, lora_rank=2, rngs=nnx.Rngs(0))), TOKENS),
    "InceptionTime": (lambda: trained(fk.nets.InceptionTime(2, 3, filters=2, blocks=1)), SERIES),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_the_same_in_onnxruntime_for_any_number_of_rows(name, tmp_path):
    make, x = MODELS[name]
    net = make()
    variables = {"variables": jax.jit(net.init)(jax.random.key(0), x)} if isinstance(net, linen.Module) else {}
    model = fk.compile(net, loss="mse", **variables)
    model.export(tmp_path / "model.onnx", x[:2])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    expected = model.predict(x)
    for rows in (1, 5):
        (found,) = session.run(None, {session.get_inputs()[0].name: x[:rows]})
        np.testing.assert_allclose(found, expected[:rows], rtol=1e-4, atol=1e-4)
