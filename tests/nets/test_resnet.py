import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import fitkit as fk
from fitkit.nets import ResNet

TINY = {"model_type": "resnet", "layer_type": "basic", "depths": [1], "hidden_sizes": [4], "embedding_size": 4}
IMAGES = np.random.default_rng(0).random((4, 9, 7, 3), np.float32)
LABELS = np.arange(4) % 2


def write_tiny(folder, *, head=True, config=TINY, preprocessing=None):
    """Store a network of one block, with random weights, in the format of transformers."""
    generator = np.random.default_rng(0)
    block = "resnet.encoder.stages.0.layers.0.layer"
    shapes = {"classifier.1.weight": (2, 4), "classifier.1.bias": (2,)} if head else {}
    for layer, inputs, size in (("resnet.embedder.embedder", 3, 7), (f"{block}.0", 4, 3), (f"{block}.1", 4, 3)):
        shapes[f"{layer}.convolution.weight"] = (4, inputs, size, size)
        shapes |= {f"{layer}.normalization.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")}
    arrays = {name: generator.uniform(-0.2, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays = {name: abs(array) + 0.5 if "normalization" in name else array for name, array in arrays.items()}
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if preprocessing is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def net(folder):
    return ResNet.pretrained(folder)


def compiled(net, **options):
    return fk.compile(net, loss="cross_entropy", **options)


@pytest.mark.parametrize(("depth", "published_count"), [(18, 11_689_512), (50, 25_557_032)])
def test_the_standard_depths_have_the_published_number_of_parameters(depth, published_count):
    params = nnx.state(nnx.eval_shape(lambda: ResNet(1000, depth)), nnx.Param)
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params)) == published_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": 0}, "classes is 0"),
        ({"depth": 20}, "depth is 20.*18, 34, 50, 101, 152"),
        ({"block": "wide"}, "Unknown block 'wide'"),
        ({"widths": (8,)}, "each of the 4 stages"),
        ({"mean": (0.5, 0.5)}, "each of 3 channels"),
        ({"std": 0}, "above 0"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ResNet(**{"classes": 2} | arguments)


def test_a_grey_channel_is_repeated(net):
    grey = IMAGES[..., :1]
    np.testing.assert_allclose(net(grey), net(grey.repeat(3, -1)), rtol=1e-5)


def test_bytes_run_from_0_to_255(net):
    pixels = (IMAGES * 255).astype(np.uint8)
    np.testing.assert_allclose(compiled(net).predict(pixels), net(pixels / 255), rtol=1e-4)


@pytest.mark.parametrize(
    ("images", "fix"),
    [
        (np.moveaxis(IMAGES, -1, 1), "np.moveaxis"),
        (IMAGES[..., 0], r"images\[\.\.\., None\]"),
        (IMAGES[0], r"image\[None\]"),
        (IMAGES[..., [0, 1, 2, 2]], "transparency"),
        (IMAGES.reshape(4, -1), "Reshape"),
        (IMAGES.astype(np.int32), "images / 255"),
    ],
)
def test_images_in_another_form_are_refused_with_the_fix(net, images, fix):
    with pytest.raises(fk.DataError, match=fix):
        net(images)


def test_a_compiled_model_refuses_channels_first_with_the_same_fix(net):
    with pytest.raises(fk.ShapeError, match="moveaxis"):
        fk.Trainer(compiled(net), (np.moveaxis(IMAGES, -1, 1), LABELS), progress=False).fit(1)


@pytest.mark.parametrize(("images", "fix"), [(IMAGES * 255, "images / 255"), (IMAGES * 4 - 2, "leave that out")])
def test_floats_beyond_0_to_1_are_told(net, images, fix):
    with pytest.raises(fk.FitWarning, match=fix):
        net(images)
    with pytest.raises(fk.FitWarning, match=fix):
        compiled(net).predict(images)


@pytest.mark.parametrize("augment", [None, [fk.augment.flip(), fk.augment.crop(1), fk.augment.mixup()]])
def test_training_pixels_up_to_255_are_told_before_the_first_step(net, augment):
    with pytest.raises(fk.FitWarning, match=r"training data, x has values .* takes pixels from 0 to 1"):
        fk.Trainer(compiled(net, augment=augment), (IMAGES * 255, LABELS), progress=False).fit(1)


def test_pixels_are_told_after_a_resize_but_not_after_a_division(net):
    with pytest.raises(fk.FitWarning, match="images / 255"):
        compiled(net, forward=lambda net, x, train: net(jax.image.resize(x, (len(x), 8, 8, 3), "linear"))).predict(
            IMAGES * 255
        )
    compiled(net, forward=lambda net, x, train: net(x / 255)).predict(IMAGES * 255)


def test_images_are_normalized_as_the_config_says(net, tmp_path):
    plain = ResNet.pretrained(write_tiny(tmp_path, preprocessing={"do_normalize": False}))
    own = ResNet.pretrained(write_tiny(tmp_path, preprocessing={"image_mean": [0.1, 0.2, 0.3], "image_std": 2}))
    np.testing.assert_allclose(own(IMAGES), plain((IMAGES - [0.1, 0.2, 0.3]) / 2), rtol=1e-5)


def test_the_normalization_is_saved_with_the_weights(folder, tmp_path):
    own = ResNet.pretrained(write_tiny(tmp_path, preprocessing={"image_mean": 0.1, "image_std": 2}))
    other = ResNet.pretrained(folder)
    compiled(own).save(tmp_path / "saved.safetensors")
    compiled(other).load(tmp_path / "saved.safetensors")
    np.testing.assert_array_equal(other(IMAGES), own(IMAGES))


def test_classes_gives_a_new_head_even_of_the_stored_size(net, folder):
    renewed = ResNet.pretrained(folder, classes=2)
    np.testing.assert_array_equal(renewed.features(IMAGES), net.features(IMAGES))
    assert not np.allclose(renewed.head.kernel[...], net.head.kernel[...])


def test_a_model_without_a_head_needs_classes(tmp_path):
    with pytest.raises(ValueError, match=r"without a head\. Pass classes="):
        ResNet.pretrained(write_tiny(tmp_path, head=False))
    assert ResNet.pretrained(tmp_path, classes=2)(IMAGES).shape == (4, 2)


def test_a_fit_moves_the_statistics_a_tenth_of_the_way_and_keeps_the_normalization(folder):
    net = ResNet.pretrained(folder, classes=2)
    normalized = net.normalize(IMAGES)
    expected = 0.9 * net.stem.norm.mean[...] + 0.1 * net.stem.conv(normalized).mean((0, 1, 2))
    fk.Trainer(compiled(net), (IMAGES, LABELS), progress=False).fit(1)
    np.testing.assert_allclose(net.stem.norm.mean[...], expected, rtol=1e-4)
    np.testing.assert_array_equal(net.normalize(IMAGES), normalized)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"architecture": "resnet50d"}, "architecture='resnet50d'"),
        ({"architecture": "resnext50_32x4d"}, "architecture='resnext50_32x4d'"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool='max'"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "model_args='output_stride'"),
        ({"model_type": "vit"}, "model_type='vit'"),
        (TINY | {"hidden_act": "silu"}, "hidden_act='silu'"),
        (TINY | {"downsample_in_bottleneck": True}, "downsample_in_bottleneck=True"),
        (TINY | {"downsample_in_first_stage": True}, "downsample_in_first_stage=True"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=name):
        ResNet.pretrained(tmp_path)


def test_weights_that_differ_from_the_config_are_refused(tmp_path):
    with pytest.raises(fk.ShapeError, match=r"stages\.0\.1"):
        ResNet.pretrained(write_tiny(tmp_path, config=TINY | {"depths": [2]}))


@pytest.mark.slow
def test_timms_resnet18_matches_pytorch_at_even_and_odd_sizes():
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.contenders.torch_resnet import resnet

    name = "timm/resnet18.a1_in1k"
    model = compiled(ResNet.pretrained(name))
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    for height, width in ((224, 224), (97, 131), (33, 18)):
        images = np.random.default_rng(0).random((2, height, width, 3), np.float32)
        np.testing.assert_allclose(model.predict(images), resnet(weights, torch.tensor(images)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_a_resnet_of_transformers_gives_its_outputs(block, tmp_path):
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type=block, depths=[2, 1, 2], hidden_sizes=[8, 16, 16], embedding_size=8, num_labels=5)
    reference = ResNetForImageClassification(config).eval()
    for array in reference.state_dict().values():
        if array.ndim == 1:
            array.uniform_(0.5, 1)
    reference.save_pretrained(tmp_path, max_shard_size="8KB" if block == "basic" else "1GB")
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}')

    images = np.random.default_rng(0).random((2, 45, 38, 3), np.float32)
    expected = reference(torch.tensor(2 * images - 1).permute(0, 3, 1, 2)).logits.detach()
    np.testing.assert_allclose(compiled(ResNet.pretrained(tmp_path)).predict(images), expected, atol=1e-4, rtol=0)
