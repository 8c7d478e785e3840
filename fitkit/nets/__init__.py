"""Ready-made networks, as Flax NNX modules."""

from fitkit.nets.bert import Bert
from fitkit.nets.inception_time import InceptionTime
from fitkit.nets.resnet import ResNet
from fitkit.nets.table import TableNet

__all__ = ["Bert", "InceptionTime", "ResNet", "TableNet"]
