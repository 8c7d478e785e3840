"""A ResNet in plain PyTorch, as a function of timm's stored weights. It needs neither timm nor torchvision."""

import itertools

import torch
from torch.nn import functional

MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])


def resnet(weights, images, training=False):
    """Return the logits of channels-last images in 0 to 1. In training, the statistics in `weights` are updated."""

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *statistics, training=training)

    def block(x, name, stride):
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        branch = x
        for number, own_stride in enumerate(strides, 1):
            branch = branch if number == 1 else branch.relu_()
            branch = layer(branch, f"{name}.conv{number}", f"{name}.bn{number}", own_stride)
        if f"{name}.downsample.0.weight" in weights:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return branch.add_(x).relu_()

    x = ((images - MEAN) / STD).permute(0, 3, 1, 2)  # This keeps the channels last in memory, which is fastest.
    x = functional.max_pool2d(layer(x, "conv1", "bn1", stride=2).relu_(), 3, stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        for position in itertools.count():
            if f"layer{stage}.{position}.conv1.weight" not in weights:
                break
            x = block(x, f"layer{stage}.{position}", stride=2 if stage > 1 and position == 0 else 1)
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
