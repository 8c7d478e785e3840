"""Ready-made networks, as Flax NNX modules."""

from fitkit.nets.resnet import ResNet

__all__ = ["ResNet"]
