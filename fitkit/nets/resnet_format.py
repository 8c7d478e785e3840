"""Reading the ResNets that timm and transformers publish: their configs, and their names for the layers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fitkit.base.jsontext import JsonValue
from fitkit.nets.published import PublishedModel

# The kind of block, and the number of blocks in each stage, by the number of layers: table 1 of the paper.
DEPTHS = {
    18: ("basic", (2, 2, 2, 2)),
    34: ("basic", (3, 4, 6, 3)),
    50: ("bottleneck", (3, 4, 6, 3)),
    101: ("bottleneck", (3, 4, 23, 3)),
    152: ("bottleneck", (3, 8, 36, 3)),
}

_NET = "ResNet"
_TIMM_ARGUMENTS_THAT_ARE_READ = ("num_classes", "in_chans")
# What transformers assumes if a config does not say, which is also all that is implemented.
_FIXED_OPTIONS = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}
_FIXED_PREPROCESSING = {"do_rescale": True, "rescale_factor": 1 / 255}

# Each pattern matches the start of a stored name. Timm counts stages and convolutions from 1.
_Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
_TIMM_NAMES: _Renames = [
    (r"layer(\d)\.", lambda match: f"stages.{int(match[1]) - 1}."),
    (r"(stages\.\d\.\d+)\.conv(\d)\.", lambda match: f"{match[1]}.branch.{int(match[2]) - 1}.conv."),
    (r"(stages\.\d\.\d+)\.bn(\d)\.", lambda match: f"{match[1]}.branch.{int(match[2]) - 1}.norm."),
    (r"(.*)\.downsample\.0\.", r"\1.shortcut.conv."),
    (r"(.*)\.downsample\.1\.", r"\1.shortcut.norm."),
    (r"conv1\.", "stem.conv."),
    (r"bn1\.", "stem.norm."),
    (r"fc\.", "head."),
]
_TRANSFORMERS_NAMES: _Renames = [
    (r"resnet\.", ""),
    (r"embedder\.embedder\.", "stem."),
    (r"encoder\.stages\.(\d+)\.layers\.", r"stages.\1."),
    (r"(.*)\.layer\.", r"\1.branch."),
    (r"(.*)\.convolution\.", r"\1.conv."),
    (r"(.*)\.normalization\.", r"\1.norm."),
    (r"classifier\.1\.", "head."),
]


@dataclass(frozen=True)
class StoredResNet:
    """What a config says about its network.

    Attributes:
        arguments: The keyword arguments of `ResNet` that build it, but for `classes`.
        head: The stored name of its head.
        renames: The replacements that turn its stored names into ours, in order.
    """

    arguments: dict[str, JsonValue]
    head: str
    renames: _Renames

    def our_name(self, name: str) -> str:
        """Return the name that a stored array has in `ResNet`, still with PyTorch's last part, such as "weight"."""
        for pattern, replacement in self.renames:
            name = re.sub(f"^{pattern}", replacement, name)
        return name


def read_config(published: PublishedModel) -> StoredResNet:
    """Return what a model's config describes, or raise a `ValueError` that names what is not implemented."""
    if "architecture" in published.config:
        return _from_timm(published)
    return _from_transformers(published)


def _from_timm(published: PublishedModel) -> StoredResNet:
    config = published.config
    depths = {f"resnet{depth}": depth for depth in DEPTHS}
    published.require("architecture", config["architecture"], list(depths), net=_NET)
    published.require("global_pool", config.get("global_pool") or "avg", ["avg"], net=_NET)
    model_args = config.get("model_args") or {}
    for name in model_args:
        published.require("model_args", name, _TIMM_ARGUMENTS_THAT_ARE_READ, net=_NET)

    images = config.get("pretrained_cfg") or config  # Early configs are flat.
    arguments = {
        "depth": depths[config["architecture"]],
        "channels": model_args.get("in_chans", images.get("input_size", [3])[0]),
        "mean": images.get("mean"),
        "std": images.get("std"),
    }
    return StoredResNet(arguments, "fc", _TIMM_NAMES)


def _from_transformers(published: PublishedModel) -> StoredResNet:
    config = published.config
    images = published.read_json("preprocessor_config.json")
    block = config.get("layer_type", "bottleneck")
    published.require("model_type", config.get("model_type"), ["resnet"], net=_NET)
    published.require("layer_type", block, ["basic", "bottleneck"], net=_NET)
    for settings, fixed in ((config, _FIXED_OPTIONS), (images, _FIXED_PREPROCESSING)):
        for option, implemented in fixed.items():
            published.require(option, settings.get(option, implemented), [implemented], net=_NET)

    is_normalized = images.get("do_normalize", True)
    arguments = {
        "depth": config.get("depths", (3, 4, 6, 3)),
        "block": block,
        "widths": config.get("hidden_sizes", (256, 512, 1024, 2048)),
        "stem_width": config.get("embedding_size", 64),
        "channels": config.get("num_channels", 3),
        "mean": images.get("image_mean") if is_normalized else 0,
        "std": images.get("image_std") if is_normalized else 1,
    }
    return StoredResNet(arguments, "classifier.1", _TRANSFORMERS_NAMES)
