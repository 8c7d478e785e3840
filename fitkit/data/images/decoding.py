"""Reading image files with Pillow: a quick look at each, and its pixels."""

import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fitkit.base.extras import import_optional
from fitkit.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS_OF_MODE = {"RGB": 3, "L": 1, "RGBA": 4}

# Pillow goes by a file's content. It would hand some other formats, such as PostScript, to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LAST_BYTES_OF_FORMAT = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\x00;"}
_BYTES_IN_A_CHECKSUM = 4096
_ORIENTATION_TAG = 0x0112
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_MOST_THREADS = 16


class ImageShape(NamedTuple):
    """The shape to which images are decoded."""

    height: int
    width: int
    channels: int

    @property
    def mode(self) -> str:
        return next(mode for mode, channels in CHANNELS_OF_MODE.items() if channels == self.channels)

    def as_arguments(self) -> str:
        """Return the arguments of `from_folder` that give this shape."""
        size = self.height if self.height == self.width else (self.height, self.width)
        return f'size={size}, mode="{self.mode}"'


class Header(NamedTuple):
    """What a quick look at a file shows.

    Attributes:
        size: The height and the width of the upright image.
        checksum: Covers the file's length and its last bytes.
        fault: Why the file cannot be decoded, or None.
    """

    size: tuple[int, int] = (0, 0)
    checksum: int = 0
    fault: str | None = None


def pillow() -> ModuleType:
    return import_optional("PIL.Image", "images")


def read_header(path: str) -> Header:
    """Look at the two ends of a file. It is decoded only if its end does not show that it is whole."""
    open_image = pillow().open
    try:
        with open(path, "rb") as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(max(0, length - _BYTES_IN_A_CHECKSUM))
            tail = file.read()
            image = open_image(file, formats=_FORMATS)
            if _may_be_cut_short(image, tail):
                image.load()
            size = _upright_size(image)
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        return Header(fault=_reason(error))
    return Header(size, zlib.crc32(tail, length % 2**32))


def read_images(paths: Sequence[str], shape: ImageShape, *, in_threads: bool = True) -> np.ndarray:
    """Return the images of these files as one float32 array, from 0 to 1. A bad file raises a DataError."""
    open_image = pillow().open
    turn_upright = import_optional("PIL.ImageOps", "images").exif_transpose
    images = np.empty((len(paths), *shape), np.float32)
    # A JPEG decodes much faster at a half, a quarter or an eighth of its size. Twice the final size keeps it sharp.
    least_side = 2 * max(shape.height, shape.width)

    def read(row: int) -> None:
        try:
            # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that lies on its side.
            with open(paths[row], "rb") as file:
                image = open_image(file, formats=_FORMATS)
                image.draft(None, (least_side, least_side))
                turn_upright(image, in_place=True)
                _write_pixels(image, shape, images[row])
        except Exception as error:
            raise DataError(f"{paths[row]} cannot be read: {_reason(error)}. Replace or delete it.") from error

    if in_threads:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "fitkit-decode") as pool:
            list(pool.map(read, range(len(paths))))
    else:
        for row in range(len(paths)):
            read(row)
    return images


def _reason(error: Exception) -> str:
    if isinstance(error, pillow().UnidentifiedImageError):
        return f"its content is not that of a {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


def _may_be_cut_short(image: "Image", tail: bytes) -> bool:
    if image.format in _LAST_BYTES_OF_FORMAT:
        return not tail.endswith(_LAST_BYTES_OF_FORMAT[image.format])
    # Pillow refuses a WebP that is cut short as it opens it. The other formats have no mark at their end.
    return image.format != "WEBP"


def _upright_size(image: "Image") -> tuple[int, int]:
    # Pillow turns a TIFF as it loads it. It would decode a PNG to look for a tag that its header lacks.
    may_be_turned = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    if may_be_turned and image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS_ORIENTATIONS:
        return image.width, image.height
    return image.height, image.width


def _write_pixels(image: "Image", shape: ImageShape, out: np.ndarray) -> None:
    """Convert and resize an image, and write its values from 0 to 1 into `out`."""
    is_deep = image.mode.startswith(("I", "F"))  # Converting these to another mode would clip them at 255.
    image = _as_unit_floats(image) if is_deep else _in_mode(image, shape.mode)
    if image.size != (shape.width, shape.height):
        image = image.resize((shape.width, shape.height), pillow().Resampling.BILINEAR)
    pixels = np.asarray(image).reshape(shape.height, shape.width, -1)
    if is_deep:
        out[..., :3] = pixels.clip(0, 1)
        out[..., 3:] = 1
    else:
        np.divide(pixels, np.float32(255), out=out)


def _as_unit_floats(image: "Image") -> "Image":
    """Return a grey image of 16 bits, or of floats, with values from 0 to 1."""
    values = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, but black is 0 and white {white}")
    return pillow().fromarray(values / white)


def _in_mode(image: "Image", mode: str) -> "Image":
    """Return an image in this mode. If that has no alpha, what is transparent becomes white, as viewers show it."""
    if image.has_transparency_data and mode != "RGBA":
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
