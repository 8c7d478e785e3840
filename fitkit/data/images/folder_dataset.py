"""The dataset of `Dataset.from_folder`, whose images are decoded when they are needed."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fitkit.base.arguments import known_name, whole_number
from fitkit.base.text import counted, short_list
from fitkit.base.trees import PyTree
from fitkit.data.dataset import Dataset, unchecked_batch
from fitkit.data.images.decoding import CHANNELS_OF_MODE, Header, ImageShape, pillow, read_header, read_images
from fitkit.data.images.listing import composed, list_images
from fitkit.data.labels import Classes
from fitkit.data.source_dataset import SourceDataset
from fitkit.errors import DataError, ShapeError
from fitkit.render.html import card, name_value_table

_BAD_FILES_SHOWN = 10
# A smaller image takes its time in Python, not in Pillow's decoders, so threads would only wait for each other.
_LEAST_PIXELS_FOR_THREADS = 200 * 200


class FolderDataset(SourceDataset):
    """The images of a folder. Its labels and paths are in memory, and only `x` and `read` decode anything.

    Attributes:
        image_shape: The shape of each row of `x`.
    """

    def __init__(self, root: Path, size: int | Sequence[int] | None, mode: str, classes: Classes | None) -> None:
        channels = CHANNELS_OF_MODE[known_name("mode", mode, CHANNELS_OF_MODE)]
        given_size = None if size is None else _height_and_width(size)
        pillow()
        listing = list_images(root, classes)
        self.row_numbers = np.arange(len(listing.names))
        self.allow_nan = False
        self._root = root
        self._names = listing.names
        self._y = None if listing.labels is None else np.array(listing.labels)
        self._folder_classes = listing.classes
        self._given_classes = None if classes is None else listing.classes
        self._row_count = len(listing.names)
        self._columns = {}
        self._headers: dict[int, Header] = {}  # Subsets share it, so that each file is looked at once.
        self._is_checked = False
        self.image_shape = ImageShape(*(given_size or self._common_size()), channels)

    @property
    def x(self) -> PyTree:
        return self.read(slice(None)).x

    @property
    def y(self) -> PyTree:
        return self._y

    @property
    def weights(self) -> None:
        return None

    @property
    def index(self) -> np.ndarray:
        return np.array([self._path(number) for number in self.row_numbers.tolist()])

    def read(self, rows: slice | list[int] | np.ndarray, *, allow_ragged: bool = False) -> Dataset:
        """Return these rows as one batch. The first call checks all files, so that a fit stops before step 1."""
        self._check_files()
        numbers = self.row_numbers[rows].tolist()
        sizes = [self._header(number).size for number in numbers]
        pixels = max(np.prod(sizes, axis=1).mean(), self.image_shape.height * self.image_shape.width)
        paths = [self._path(number) for number in numbers]
        x = read_images(paths, self.image_shape, in_threads=pixels >= _LEAST_PIXELS_FOR_THREADS)
        return unchecked_batch(x, None if self._y is None else self._y[rows], None)

    def is_ragged(self) -> bool:
        return False

    def row_keys(self) -> np.ndarray:
        return np.array([hash(path) for path in self.index.tolist()])

    def facts(self) -> dict[str, str]:
        # The folder's own path is left out, so that it may be moved, or lie elsewhere on each host.
        checksum = 0
        for number in self.row_numbers.tolist():
            entry = f"{composed(self._names[number])}/{self._header(number).checksum}/"
            checksum = zlib.crc32(entry.encode(errors="backslashreplace"), checksum)
        return {"files": f"{counted(len(self), 'image')} whose names and contents have checksum {checksum:08x}"}

    def _repr_html_(self) -> str:
        facts = {"folder": str(self._root), "x": f"float32 {tuple(self.image_shape)} a row"}
        if self._folder_classes:
            facts["classes"] = short_list(self._folder_classes)
        return card("Dataset", counted(len(self), "image"), name_value_table(facts))

    def _describe(self) -> str:
        classes = f"the classes [{short_list(self._folder_classes)}]" if self._folder_classes else "no classes"
        return f"{counted(len(self), 'image')} of shape {tuple(self.image_shape)}, with {classes}"

    def _keep_rows(self, rows: slice | np.ndarray) -> None:
        super()._keep_rows(rows)
        if self._y is not None:
            self._y = self._y[rows]

    def _settle_classes(self) -> None:
        """Do nothing, since every subset has a class for each folder already."""

    def _find_classes(self, target: str) -> Classes | None:
        return self._folder_classes

    def _path(self, number: int) -> str:
        return os.path.join(self._root, self._names[number].replace("/", os.sep))

    def _header(self, number: int) -> Header:
        if number not in self._headers:
            self._headers[number] = read_header(self._path(number))
        return self._headers[number]

    def _check_files(self) -> None:
        if self._is_checked:
            return
        bad = [number for number in self.row_numbers.tolist() if self._header(number).fault]
        if bad:
            # They are forgotten, so that a file that has been mended is looked at again.
            faults = [f"  {self._path(number)}: {self._headers.pop(number).fault}" for number in bad]
            shown = faults[:_BAD_FILES_SHOWN] + ["  ..."] * (len(faults) > _BAD_FILES_SHOWN)
            listed = "\n".join(shown)
            raise DataError(
                f"{len(bad):,} of {counted(len(self), 'image')} cannot be read:\n{listed}\nReplace or delete each such "
                "file, and call from_folder again. Or leave it out: data[data.index != path]."
            )
        self._is_checked = True

    def _common_size(self) -> tuple[int, int]:
        """Return the size that all images have, or raise. Bad files wait for `read`, so that they can be left out."""
        headers = {number: self._header(number) for number in range(len(self))}
        sizes = {number: header.size for number, header in headers.items() if not header.fault}
        if not sizes:
            self._check_files()
        (commonest, count), *others = Counter(sizes.values()).most_common()
        if others:
            odd = next(number for number, size in sizes.items() if size != commonest)
            raise ShapeError(
                f"The images have {len(others) + 1:,} different sizes, but a batch needs one. The commonest (height, "
                f"width) is {commonest}, in {count:,} of {len(sizes):,}, and {self._path(odd)} has {sizes[odd]}. Pass "
                "size= to resize them all, such as size=224 or size=(120, 160). To predict, use the size of training."
            )
        return commonest


def image_shape_of(data: object) -> ImageShape | None:
    """Return the shape of the images if the data is a folder of them, and otherwise None."""
    return data.image_shape if isinstance(data, FolderDataset) else None


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, tuple | list):
        side = whole_number("size", size)
        return side, side
    if len(size) != 2:
        raise ValueError(f"size is {size!r}, but it must be one number or (height, width). mode sets the channels.")
    return whole_number("The height in size", size[0]), whole_number("The width in size", size[1])
