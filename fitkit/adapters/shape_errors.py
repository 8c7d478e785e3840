"""Saying why inputs do not fit a model."""

import math
import re
import traceback
from typing import Any

import flax
import jax
from flax import nnx

from fitkit.adapters.base import dotted
from fitkit.adapters.modes import kind_of, layers
from fitkit.base.tasks import Shape
from fitkit.errors import DataError, ShapeError

_ABOUT_SHAPES = re.compile(r"shape|dimension|\brank\b|\bax[ie]s\b|\bndim\b|to unpack|many indices|integer", re.I)
_ABOUT_ARGUMENTS = re.compile(r"__call__\(\) (got an unexpected|missing \d|takes |got multiple)")


def explain(error: Exception, module: Any, what: str, x: Any, rows: int) -> ShapeError | None:
    """Return a better error, or None if the module failed for some other reason than its inputs."""
    kinds = (TypeError, ValueError, IndexError, AssertionError, flax.errors.FlaxError)
    if isinstance(error, jax.errors.JAXTypeError | DataError) or not isinstance(error, kinds):
        return None
    found = jax.tree.map(lambda leaf: f"{leaf.dtype} of shape {(rows, *leaf.shape[1:])}", x)
    if isinstance(error, TypeError) and _ABOUT_ARGUMENTS.search(str(error)):
        return ShapeError(
            f"The {what}, {found}, do not fit the model's arguments: {error}. A dict reaches it as keywords and a "
            "tuple as positional arguments. To call it otherwise, compile with forward=lambda module, x, train: ..."
        )
    data_shape = (rows, *x.shape[1:]) if hasattr(x, "shape") else ()
    path, layer, received = _failing_layer(error, module)
    expected, fix = _expectation(layer, received, data_shape or received or ())
    if not expected and not _ABOUT_SHAPES.search(str(error)):
        return None
    name = f"layer {dotted(path)} ({type(layer).__name__})" if path else kind_of(layer).__name__
    got = f"got a batch of shape {received}" if received else "failed"
    detail = f" but expects {expected}." if expected else f": {str(error).rstrip('.')}."
    return ShapeError(
        f"The {what}, {found}, do not fit the model: {name} {got}{detail}\n"
        f"{fix or 'Reshape the data, or change that layer.'}"
    )


def _failing_layer(error: Exception, module: Any) -> tuple[tuple[Any, ...], Any, Shape | None]:
    paths = {id(layer): path for path, layer in layers(module)}
    found: tuple[tuple[Any, ...], Any, Shape | None] = ((), module, None)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer, names = frame.f_locals.get("self"), frame.f_code.co_varnames
        if isinstance(layer, nnx.Module) and frame.f_code.co_name == "__call__" and len(names) > 1:
            shape = getattr(frame.f_locals.get(names[1]), "shape", None)
            if shape and isinstance(layer, nnx.Conv) and frame.f_locals.get("num_batch_dimensions") == 0:
                shape = shape[1:]  # Conv took the batch for one sample, and put an axis of its own in front.
            found = (paths.get(id(layer), ()), layer, shape)
            if isinstance(layer, nnx.RNN) and shape and (len(shape) < 3 or shape[-1] != _width(layer)):
                break  # Its cell sees single time steps, which say little about the data.
    return found


def _width(layer: Any) -> Any:
    layer = layer.cell if isinstance(layer, nnx.RNN) else layer
    return getattr(layer, "in_features", None) or getattr(layer, "num_features", None)


def _expectation(layer: Any, received: Shape | None, data: Shape) -> tuple[str, str]:
    if isinstance(layer, nnx.Embed):
        return "integer ids", "Convert the inputs with x.astype(int)."
    width = _width(layer)
    if not isinstance(width, int) or not received:
        return "", ""
    is_convolution = isinstance(layer, nnx.Conv | nnx.ConvTranspose)
    spatial = (1 if isinstance(layer.kernel_size, int) else len(layer.kernel_size)) if is_convolution else 0
    spatial = 1 if isinstance(layer, nnx.RNN) else spatial
    if received[-1] == width and len(received) >= spatial + 2:
        return "", ""
    axes = {1: "length", 2: "height, width", 3: "depth, height, width"}.get(spatial, "...")
    expected = f"(rows, {axes}, {width}), with the channels last" if spatial else f"a last axis of {width}"
    if len(data) > 2 and data[1] == width and len(data) >= spatial + 2:
        return expected, "The channel axis seems to come first. Move it to the end: np.moveaxis(x, 1, -1)."
    if len(data) == spatial + 1 or (width == 1 and not spatial and received[1:] == data[1:]):
        axis = "channel" if spatial else "feature"
        also = "" if width == 1 else f" The layer then needs 1 input {axis}, not {width}."
        return expected, f"The {axis} axis seems to be missing. Add it: x[..., None].{also}"
    if not spatial and len(data) > 2 and math.prod(data[1:]) == width:
        return expected, "Flatten each row: x.reshape(len(x), -1)."
    if len(data) < spatial + 2:
        return expected, f"Reshape the data to (rows, {axes}, channels)."
    return expected, f"Build that layer for {received[-1]} inputs, or give the model the data it was built for."
