"""The three kinds of data behind one interface: arrays, rows that are read by index, and streams."""

from fitkit.data.dataset import SourceDataset
from fitkit.data.stream import Data, Stream
from fitkit.data.stream_reader import Reader
from fitkit.feeds.indexed import Arrays, ByIndex
from fitkit.feeds.source import Cutting, Source
from fitkit.feeds.streamed import Streamed
from fitkit.step.recipe import Recipe


def source_of(recipe: Recipe, name: str, data: Data | Reader, cutting: Cutting, epoch: int = 1) -> Source:
    if isinstance(data, Stream | Reader):
        return Streamed(recipe, name, Reader(data) if isinstance(data, Stream) else data, epoch, cutting.group)
    if isinstance(data, SourceDataset):
        return ByIndex(recipe, name, data, cutting)
    return Arrays(recipe, name, data, cutting)
