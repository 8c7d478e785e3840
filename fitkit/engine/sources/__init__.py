"""The three kinds of data behind one interface: arrays, rows that are read by index, and streams."""

from fitkit.data.dataset import SourceDataset
from fitkit.data.reading import Reader
from fitkit.data.stream import Data, Stream
from fitkit.engine.recipe import Recipe
from fitkit.engine.sources.base import Cutting, Source
from fitkit.engine.sources.indexed import Arrays, ByIndex
from fitkit.engine.sources.streamed import Streamed


def source_of(recipe: Recipe, name: str, data: Data | Reader, cutting: Cutting, epoch: int = 1) -> Source:
    if isinstance(data, Stream | Reader):
        return Streamed(recipe, name, Reader(data) if isinstance(data, Stream) else data, epoch, cutting.group)
    if isinstance(data, SourceDataset):
        return ByIndex(recipe, name, data, cutting)
    return Arrays(recipe, name, data, cutting)
